#!/usr/bin/env bash
# Packs //:bundled and the libraries that it needs into dist/moeroute and dist/moeroute.tar.gz.
# Called by ./run dist.
set -euo pipefail
cd "$(dirname "$0")/.."
out=dist/moeroute
rm -rf "$out" && mkdir -p "$out"/{bin,include,lib/cmake/moeroute,bench,tests}

# Copies a binary, points it at the bundle's lib, and prints the libraries that it needs.
place() {
  local from="bazel-bin/$1" to="$out/$2"
  install -sm755 --strip-program=x86_64-conda-linux-gnu-strip "$from" "$to"
  patchelf --force-rpath --set-rpath "\$ORIGIN/$(realpath --relative-to="$(dirname "$to")" "$out/lib")" "$to"
  ldd "$from" | sed -n "s|.* => \($CONDA_PREFIX/.*\) (0x.*|\1|p"
}

{
  for program in server/moeroute-server bench/moeroute-bench tests/moeroute-tests; do
    place "$program" "bin/$(basename "$program")"
  done
  place libmoeroute.so lib/libmoeroute.so
} | xargs -d '\n' realpath --no-symlinks | sort -u | xargs -d '\n' install -m755 -t "$out/lib"
x86_64-conda-linux-gnu-strip "$out"/lib/{libstdc++.so.6,libgcc_s.so.1}

x86_64-conda-linux-gnu-g++ -std=c++20 -I. -isystem "$CONDA_PREFIX/include" -MM \
  client/lane.h client/shared_memory.h server/server.h |
  grep -oE '[a-z_/]+\.h\b' | sort -u | xargs cp --parents -t "$out/include"
cp -r "$CONDA_PREFIX/include/absl" "$out/include/"

cp deploy/moerouteConfig.cmake "$out/lib/cmake/moeroute/"
version="$("$out/bin/moeroute-server" --version | cut -d' ' -f2)"
sed "s/@VERSION@/$version/" deploy/moerouteConfigVersion.cmake >"$out/lib/cmake/moeroute/moerouteConfigVersion.cmake"
cp -r LICENSE README.md CHANGELOG.md docs examples proto/routing.proto "$out/"
cp bench/*.py "$out/bench/"
cp -r tests/{python,manual,afd} "$out/tests/"
find "$out" \( -name __pycache__ -o -name BUILD \) -prune -exec rm -r {} +
tar -C dist --owner=0 --group=0 -czf dist/moeroute.tar.gz moeroute
echo "Wrote dist/moeroute and dist/moeroute.tar.gz"
