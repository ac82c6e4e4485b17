#!/usr/bin/env bash
# Checks formatting, lint and types; with --fix, reformats first. Called by ./run lint.
set -euo pipefail
export PATH="$1/bin:$PATH"
cd "$(dirname "$0")/.."

# Runs a command on the checkout's files that match any of some patterns.
on() {
  local patterns
  read -ra patterns <<<"$1"
  git ls-files -z --cached --others --exclude-standard "${patterns[@]}" | xargs -0 "${@:2}"
}
cpp='*.cc *.h *.cu *.cuh'
starlark='*BUILD *.bzl WORKSPACE'
# The first two ask for files of rules_cc that bazel/offline.bzl has no stand-ins for.
warnings=-native-cc-common,-native-cc-info,-function-docstring-args

if [ "${2:-}" = --fix ]; then
  on "$cpp" clang-format -i
  on "$starlark" buildifier -lint=fix -warnings="$warnings"
  ruff format --quiet
  ruff check --quiet --fix
fi
on "$cpp" clang-format --dry-run --Werror
on "$starlark" buildifier -mode=check -lint=warn -warnings="$warnings"
on 'run .ci/run *.sh' shellcheck --external-sources
ruff format --check --quiet
ruff check --quiet
mypy &
types=$!

# clang-tidy needs the generated headers. It cannot parse nvcc's commands, so .cu files are left out.
build //proto:all //lane/protocol:source_digest //server:version_h
execution_root="$(bazel info execution_root)" output_base="$(bazel info output_base)"
bazel aquery --ui_event_filters=-info --noshow_progress --output=jsonproto 'mnemonic(CppCompile, //...)' |
  python bazel/compdb.py "$execution_root" "$output_base" >compile_commands.json
precompiled="$(mktemp -d)"
trap 'rm -r "$precompiled"' EXIT
python bazel/precompile.py "$precompiled"
on '*.cc' -P "$(nproc)" -n 1 clang-tidy -p "$precompiled" --quiet
wait "$types"
echo "Lint is clean."
