#!/usr/bin/env bash
# Runs the C++ and the Python tests, and adds up their results. Called by ./run test.
set -euo pipefail
check="$1"
cd "$(dirname "$0")/.."
build //:bundled //examples:client //tests:races
results="$(mktemp -d)"
trap 'rm -r "$results"' EXIT

status=0
bazel-bin/examples/client || status=1
PATH="$PWD/bazel-bin/tests:$PATH" moeroute-tests --gtest_output="xml:$results/cpp.xml" >"$results/log" 2>&1 || status=1
bazel-bin/tests/races --gtest_output="xml:$results/races.xml" >>"$results/log" 2>&1 || { status=1; rm -f "$results/races.xml"; }
# Shows what failed tests printed, and one line for each reason to skip.
awk '/^\[ RUN/ { held = "" } { held = held $0 "\n" } /^\[  FAILED  \].* ms\)$/ { printf "%s", held }
     /^\[(       OK|  SKIPPED|  FAILED)/ { held = "" } /^needs / { skips[$0]++ }
     END { printf "%s", held; for (why in skips) print "C++: skipped " skips[why] ": " why }' "$results/log"
python deploy/pack_wheel.py --unpacked
PATH="$check/bin:$PATH" PYTHONPATH="$PWD/dist/unpacked" python -m pytest -q -rfEs --junitxml="$results/python.xml" tests || status=1

python - "$results"/{cpp,races,python}.xml <<'PYTHON'
import collections, os, sys
from xml.etree import ElementTree

counts = collections.Counter()
for path in sys.argv[1:]:
    counts["failed"] += not os.path.exists(path)  # The suite crashed.
    for case in ElementTree.parse(path).iter("testcase") if os.path.exists(path) else []:
        tags = {child.tag for child in case}
        counts["failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
PYTHON
exit "$status"
