"""Packs the Python package and the libraries that it needs into dist/. Called by ./run dist.

Its host may have loaded other versions of libstdc++, Abseil, gRPC or OpenSSL, in any order. So the
wheel's copies get file and symbol names of their own. The tests use that form too, which
stays in dist/unpacked. An argument names another folder for the wheel.
"""

import concurrent.futures
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PREFIX = Path(os.environ["CONDA_PREFIX"])
BUILT = Path("bazel-bin/client/python")
LIBGCC = "libgcc_s.so.1"
OWN = "libmoeroute.so"
TAG = "cp311-abi3-manylinux_2_28_x86_64"


def run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def libraries_of(binaries: list[Path]) -> dict[str, Path]:
    found = re.findall(r"(\S+) => (.+) \(0x", run("ldd", *binaries))
    return {
        name: Path(path).resolve()
        for name, path in found
        if path.startswith(str(PREFIX)) or name == OWN
    }


def isolate(package: Path, binaries: list[Path], libraries: dict[str, Path]) -> None:
    (package / "lib").mkdir()
    copies = {
        name: Path(shutil.copy(path, package / "lib" / f"moeroute-{name}"))
        for name, path in libraries.items()
    }
    listings = {
        name: run("x86_64-conda-linux-gnu-nm", "-D", "--defined-only", copy)
        for name, copy in copies.items()
    }

    def patch(file: Path) -> None:
        # A process must have one unwinder, so libgcc is the host's. But Highway, which throws
        # nothing, needs float16 conversions that libgcc has only since GCC 12.
        own_libgcc = file.name.startswith(("moeroute-libhwy", f"moeroute-{LIBGCC}"))
        private = [name for name in copies if own_libgcc or name != LIBGCC]
        listing = "".join(listings[name] for name in private)
        symbols = set(re.findall(r"^\w+ [^A] ([^@\s]+)", listing, re.MULTILINE))
        file.chmod(0o755)
        run("x86_64-conda-linux-gnu-strip", file)
        with tempfile.NamedTemporaryFile("w") as names:
            names.writelines(f"{symbol} mr{symbol}\n" for symbol in symbols)
            names.flush()
            run("patchelf", "--rename-dynamic-symbols", names.name, file)
        renamed = (("--replace-needed", name, copies[name].name) for name in private)
        run("patchelf", *itertools.chain(*renamed), file)
        is_library = file in copies.values()
        rpath = "$ORIGIN" if is_library else "$ORIGIN/lib"
        run("patchelf", "--force-rpath", "--set-rpath", rpath, file)
        if is_library:
            run("patchelf", "--set-soname", file.name, file)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(patch, [*binaries, *copies.values()]))


def describe(root: Path, libraries: dict[str, Path]) -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    info = root / f"moeroute-{project['version']}.dist-info"
    (info / "licenses").mkdir(parents=True)
    shutil.copy("LICENSE", info / "licenses")
    bundled = {os.path.relpath(path, PREFIX.resolve()) for path in libraries.values()}
    for record in (json.loads(file.read_text()) for file in PREFIX.glob("conda-meta/*.json")):
        licenses = Path(record["extracted_package_dir"], "info/licenses")
        if bundled.intersection(record["files"]) and licenses.is_dir():
            shutil.copytree(licenses, info / "licenses" / record["name"])
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", project["name"]),
        ("Version", project["version"]),
        ("Summary", project["description"]),
        ("License-Expression", project["license"]),
        ("Requires-Python", project["requires-python"]),
        *(("Requires-Dist", dependency) for dependency in project["dependencies"]),
        ("Description-Content-Type", "text/markdown"),
    ]
    header = "".join(f"{name}: {value}\n" for name, value in fields)
    (info / "METADATA").write_bytes(f"{header}\n".encode() + Path("README.md").read_bytes())
    (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAG}\n")
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in groups.items()
        )
    )


def main() -> None:
    root = Path("dist/unpacked")
    shutil.rmtree(root, ignore_errors=True)
    package = root / "moeroute"
    shutil.copytree("client/python/moeroute", package, ignore=shutil.ignore_patterns("__pycache__"))
    for proto in Path("proto").glob("*.proto"):
        shutil.copy(proto, package)
    # A wheel for the tests has its own folder, and they do not build the bindings for Python 3.11.
    bindings = "_native.abi3.so" if sys.argv[1:] else "_native.*.so"
    built = [*BUILT.glob(f"moeroute/{bindings}"), BUILT / "site/moeroute/moeroute-server"]
    libraries = libraries_of(built)
    isolate(package, [Path(shutil.copy(file, package)) for file in built], libraries)

    describe(root, libraries)
    folder = Path(*sys.argv[1:] or ["dist"])
    folder.mkdir(exist_ok=True)
    for old in folder.glob("moeroute-*.whl"):
        old.unlink()
    print(run(sys.executable, "-m", "wheel", "pack", "-d", folder, root), end="")


if __name__ == "__main__":
    main()
