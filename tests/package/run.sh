#!/usr/bin/env bash
# Tests what ./run dist has written. Called by ./run test package.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PATH="$PATH:$1/bin:$2/bin"

MOEROUTE_TEST_BUILDS=1 PYTHONPATH="$PWD/dist/unpacked" "$1/bin/python" -m pytest -q -rfEs tests/manual
exec "$1/bin/python" -m pytest -q -rfEs tests/package "${@:3}"
