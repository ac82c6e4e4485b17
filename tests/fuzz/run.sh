#!/usr/bin/env bash
# Runs libFuzzer on each target at once, for 600 seconds unless told otherwise. Called by ./run fuzz.
# Corpora, logs and findings are kept in dist/fuzz.
set -euo pipefail
cd "$(dirname "$0")/../.."
build --config=fuzz //tests:fuzzer
mkdir -p dist/fuzz/{lib,requests,socket,mailbox}
built="$(bazel info --config=fuzz bazel-bin)"
install "$built/tests/fuzzer" dist/fuzz/
install "$built/libmoeroute.so" dist/fuzz/lib/
cd dist/fuzz
jobs=()
for target in requests socket mailbox; do
  MOEROUTE_FUZZ="$target" ./fuzzer -max_total_time="${1:-600}" -max_len=4096 -timeout=120 \
    -rss_limit_mb=6144 -artifact_prefix="$target-" "$target" &>"$target.log" &
  jobs+=($!)
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done
tail -n 2 ./*.log
exit "$status"
