"""What the wheel needs of its host, and what the bundle gives its users."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import moeroute
from moeroute._cli.serve import SERVER

ROOT = Path(__file__).parents[1]
PREFIX, TARGET = os.environ["CONDA_PREFIX"], "x86_64-conda-linux-gnu"
TOOLS = f"{PREFIX}/bin/{TARGET}"
FLAGS = ["-std=c++20", f"-I{ROOT}", f"-isystem{PREFIX}/include"]
LIBRARY = ROOT / "bazel-bin/libmoeroute.so"
INCLUDES = "".join(
    f'#include "{name}.h"\n' for name in ("client/lane", "client/shared_memory", "server/server")
)
FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl")
# The newest symbol versions that the wheel's tag, manylinux_2_28, allows.
NEWEST = {"GLIBC": (2, 28), "GCC": (7, 0, 0)}
OF_THE_HOST = re.compile(r"(ld-linux-x86-64|lib(c|dl|gcc_s|m|pthread|resolv|rt|util))\.so\.\d")


def run(*command):
    return subprocess.check_output(command, text=True)


def test_the_wheel_needs_no_more_than_its_tag_promises():
    package = Path(moeroute.__file__).parent
    own = {file.name: file for file in package.glob("lib/*")}
    assert own, "this is not the packed form"
    beyond = []
    for file in (*own.values(), *package.glob("*.so"), SERVER):
        headers = run(f"{TOOLS}-objdump", "-p", file)
        needed = set(re.findall(r"NEEDED +(\S+)", headers)) - set(own)
        beyond += [(file.name, name) for name in needed if not OF_THE_HOST.fullmatch(name)]
        for library, lines in re.findall(r"required from (\S+):\n((?: +0x.*\n)+)", headers):
            for version in re.findall(r"(\S+)\n", lines) if library not in own else ():
                family, _, number = version.partition("_")
                if tuple(map(int, number.split("."))) > NEWEST[family]:
                    beyond.append((file.name, version))
    assert beyond == []


def declared_without_a_body(node):
    inner = node.get("inner", [])
    has_body = (
        node.get("explicitlyDefaulted")
        or node.get("explicitlyDeleted")
        or any(each.get("kind") == "CompoundStmt" for each in inner)
    )
    if node.get("kind") in FUNCTIONS and not (
        has_body or node.get("isImplicit") or node.get("pure")
    ):
        yield node.get("mangledName")
    for each in inner if "Template" not in node.get("kind", "") else ():
        yield from declared_without_a_body(each)


def test_the_bundles_library_defines_every_function_of_the_public_headers(tmp_path):
    (tmp_path / "all.cc").write_text(INCLUDES)
    dump = ["-fsyntax-only", "-Xclang=-ast-dump=json", "-Xclang=-ast-dump-filter=moeroute"]
    toolchain = [
        f"--gcc-toolchain={PREFIX}",
        f"--target={TARGET}",
        f"--sysroot={PREFIX}/{TARGET}/sysroot",
    ]
    trees = run("clang-22", *FLAGS, *toolchain, *dump, tmp_path / "all.cc")
    nodes = json.loads("[" + trees.replace("\n}\n{", "\n},\n{") + "]")
    declared = set(declared_without_a_body({"inner": nodes}))
    assert any("FromFile" in name for name in declared)
    assert declared - set(run(f"{TOOLS}-nm", "-D", "--defined-only", LIBRARY).split()) == set()


def test_the_manuals_cpp_runs_without_ndebug(tmp_path):
    calls, embedding = re.findall(
        r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL
    )
    program = f"""{INCLUDES}
        using namespace moeroute;
        int main() {{
          std::vector<float> zeros(16);
          const Tensor logits = Tensor::Matrix(DType::kFloat32, 1, 16, zeros.data());
          const Tensor bias = Tensor::Vector(DType::kFloat32, 16, zeros.data());
          const Tensor &next_logits = logits, &new_bias = bias;
          const RouterConfig config = *RouterConfig::FromFile("config.json");
          const Route op = {{.config = config, .logits = logits}};
          Stream stream = nullptr;
          {embedding.replace("cuda:0", "cpu")}
          if (!routes.ok()) return 1;
          {{ {calls} return chosen.ok() && routes.ok() && updated.ok() ? 0 : 2; }}
        }}"""
    (tmp_path / "main.cc").write_text(program.replace("/tmp/moeroute", str(tmp_path)))
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2})
    )
    libraries = [LIBRARY, *Path(PREFIX).glob("lib/libabsl_*.so")]
    search = f"-Wl,--as-needed,-rpath,{LIBRARY.parent}:{PREFIX}/lib,-rpath-link,{PREFIX}/lib"
    run(f"{TOOLS}-g++", *FLAGS, tmp_path / "main.cc", search, *libraries, "-o", tmp_path / "main")
    assert subprocess.call(tmp_path / "main", cwd=tmp_path) == 0


def test_every_program_gives_the_projects_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert moeroute.__version__ == version
    assert run(SERVER, "--version") == f"moeroute {version}\n"
    assert run(sys.executable, "-m", "moeroute", "--version") == f"moeroute {version}\n"
    assert (
        f"newTag: {version} " in (ROOT / "deploy/kubernetes/server/kustomization.yaml").read_text()
    )
