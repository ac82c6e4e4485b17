#!/usr/bin/env bash
# The bundle's bin/python: this host's Python 3.12, with the bundle's moeroute importable.
bundle="$(dirname "$(dirname "$(readlink -f "$0")")")"
export PYTHONPATH="$bundle/python${PYTHONPATH:+:$PYTHONPATH}"
export MOEROUTE_SERVER="$bundle/bin/moeroute-server"
# The bundled libraries need their own libstdc++, even if torch is imported first. It is preloaded
# by name, since LD_PRELOAD cannot hold a path with a space.
export LD_LIBRARY_PATH="$bundle/lib/runtime${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export LD_PRELOAD="libstdc++.so.6${LD_PRELOAD:+:$LD_PRELOAD}"
[ "$(basename "$0")" = moeroute ] && set -- -m moeroute "$@"
exec "${PYTHON:-python3}" "$@"
