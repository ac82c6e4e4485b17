#!/usr/bin/env bash
# Runs the tests, prints each phase's time, and adds up the results. Called by ./run test, with the
# test environment, one of all, cpp, python, vllm and sglang, and for vllm any releases.
# shellcheck disable=SC2329  # `phase` calls the functions.
set -euo pipefail
check="$1" which="$2"
shift 2
cd "$(dirname "$0")/.."
results="$(mktemp -d)"
trap 'rm -r "$results"' EXIT
newest_vllm=0.36.0
jobs="$(nproc)"
# Each of these has a process's worth of memory, and lanes keep two cores busy.
[ "$jobs" -le 4 ] || jobs=4

# Runs a GoogleTest program under a name. Shows what failed tests printed, and each reason to skip.
gtest() {
  local status=0
  "${@:2}" --gtest_output="xml:$results/$1.xml" >"$results/$1.log" 2>&1 || status=1
  awk '/^\[ RUN/ { held = "" } { held = held $0 "\n" } /^\[  FAILED  \].* ms\)$/ { printf "%s", held }
       /^\[(       OK|  SKIPPED|  FAILED)/ { held = "" } /^needs / { skips[$0]++ }
       END { if (held ~ /^\[ RUN/) printf "%s", held; for (why in skips) print "C++: skipped " skips[why] ": " why }' "$results/$1.log"
  if [ "$status" != 0 ] && [ ! -e "$results/$1.xml" ]; then
    echo "C++: $1 has crashed, so its later tests have not run."
    echo '<testcase><error/></testcase>' >"$results/$1.xml"
  fi
  return "$status"
}

test_cpp() {
  local status=0 shards=() alone='*Lanes*:*Unruly*:*Exchange*:*NewStage*:Overload*:Turns*:Soak*'
  bazel-bin/examples/client || status=1
  export PATH="$PWD/bazel-bin/tests:$PATH"
  for ((shard = 0; shard < jobs; shard++)); do
    GTEST_TOTAL_SHARDS="$jobs" GTEST_SHARD_INDEX="$shard" gtest "shard$shard" moeroute-tests --gtest_filter="-$alone" &
    shards+=($!)
  done
  for shard in "${shards[@]}"; do wait "$shard" || status=1; done
  # These need the machine to themselves: they spin, and some must be answered within milliseconds.
  gtest alone moeroute-tests --gtest_filter="$alone" || status=1
  gtest races timeout 300 races || status=1
  return "$status"
}

# Runs pytest under a name, in the Python that is given next.
pytest() { "$2" -m pytest -q -rfEs -n "$jobs" --junitxml="$results/$1.xml" "${@:3}"; }

# Installs an engine, about 10 GB, with the wheel. The first argument is the environment's folder.
install_engine() {
  local uv=("$check/bin/uv" --quiet --native-tls)
  "${uv[@]}" venv --allow-existing --python "$CONDA_PREFIX/bin/python" "$1" &&
    "${uv[@]}" pip install --python "$1" --reinstall-package moeroute "${@:2}" \
      pytest pytest-timeout pytest-xdist dist/tested/moeroute-*.whl
}
engines="${XDG_CACHE_HOME:-$HOME/.cache}/moeroute"

test_vllm() {
  phase "Installing vLLM $1" install_engine "$engines/vllm-$1" "vllm==$1" &&
    PYTHONPATH='' phase "Tests with vLLM $1" pytest "vllm-$1" "$engines/vllm-$1/bin/python" \
      tests/{vllm_plugin,afd,manual} tests/python/test_{provider,torch_ops}.py
}

test_sglang() {
  phase "Installing SGLang $1" install_engine "$engines/sglang-$1" "sglang==$1" \
    --prerelease=allow --excludes tests/sglang_plugin/excluded.txt &&
    PYTHONPATH='' phase "Tests with SGLang $1" pytest sglang "$engines/sglang-$1/bin/python" tests/sglang_plugin &&
    PYTHONPATH='' phase "SGLang's page" pytest sglang-page "$engines/sglang-$1/bin/python" tests/manual -k sglang
}

status=0
phase Building build //:bundled //examples:client //tests:races
if [[ $which =~ all|cpp ]]; then phase "C++ tests" test_cpp || status=1; fi
if [ "$which" != cpp ]; then phase "Packing the wheel" python deploy/pack_wheel.py dist/tested; fi
if [[ $which =~ all|python ]]; then
  PATH="$check/bin:$PATH" PYTHONPATH="$PWD/dist/unpacked" phase "Python tests" pytest python python tests || status=1
fi
if [[ $which =~ all|vllm ]]; then
  for release in "${@:-$newest_vllm}"; do test_vllm "$release" || status=1; done
fi
if [ "$which" = sglang ]; then test_sglang 1.0.1 || status=1; fi

python - "$status" "$results"/*.xml <<'PYTHON'
import collections, sys
from xml.etree import ElementTree

counts = collections.Counter()
for path in sys.argv[2:]:
    for case in ElementTree.parse(path).iter("testcase"):
        tags = {child.tag for child in case}
        counts["failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"] += 1
counts["failed"] = counts["failed"] or int(sys.argv[1])  # A suite has crashed, or could not start.
print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
PYTHON
exit "$status"
