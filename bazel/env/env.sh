# shellcheck shell=bash
# Installs the locked conda-forge environments into the user's cache. Sourced by ./run.

cache="${XDG_CACHE_HOME:-$HOME/.cache}/moeroute"
micromamba_version=2.9.0-0
micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
micromamba_releases="${MOEROUTE_MICROMAMBA_RELEASES:-https://github.com/mamba-org/micromamba-releases/releases/download}"

# Prints the path of micromamba, downloading the pinned release if there is none.
find_micromamba() {
  command -v micromamba && return
  local program="$cache/micromamba-$micromamba_version"
  local url="$micromamba_releases/$micromamba_version/micromamba-linux-64"
  if [ ! -x "$program" ]; then
    echo "Downloading $url" >&2
    curl -fsSL --create-dirs -o "$program.part" "$url" || return
    sha256sum --check --quiet <<<"$micromamba_sha256  $program.part" >&2 || return
    chmod +x "$program.part" && mv "$program.part" "$program"
  fi
  echo "$program"
}

micromamba_create() {
  local micromamba
  micromamba=$(find_micromamba) || return
  env -u CONDA_PREFIX "$micromamba" create -y --root-prefix "$cache/mamba" --override-channels -c conda-forge "$@"
}

# Prints the prefix of environment $1 (one of the .yml files), installing it on first use.
environment() {
  local lock="${root:?}/bazel/env/$1.txt" prefix
  prefix="$cache/$1-$(sha256sum <"$lock" | cut -c1-12)"
  mkdir -p "$cache"
  (
    flock 9
    [ -e "$prefix/.complete" ] && exit
    echo "Installing the $1 environment, $(wc -l <"$lock") packages, into $prefix" >&2
    rm -rf "$prefix"
    micromamba_create --quiet -p "$prefix" -f "$lock" >&2 && touch "$prefix/.complete"
  ) 9>"$cache/install.lock" || return
  echo "$prefix"
}

# Solves $1.yml into $1.txt: one name=version=build line a package.
lock_environment() {
  local packages
  packages=$(micromamba_create -p "$cache/solve" -f "$root/bazel/env/$1.yml" --dry-run --json |
    python3 -c 'import json, sys
for package in json.load(sys.stdin)["actions"]["LINK"]:
    print("{name}={version}={build}".format(**package))') || return
  LC_ALL=C sort <<<"$packages" >"$root/bazel/env/$1.txt"
}
