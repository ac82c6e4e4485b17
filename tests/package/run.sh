#!/usr/bin/env bash
# Tests what ./run dist has written. Called by ./run test package.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH="$PATH:$1/bin" exec "$1/bin/python" -m pytest -q -rfEs tests/package "${@:2}"
