"""Each part of the package, and of the C library, imports only parts listed before it."""

import ast
import graphlib
import hashlib
import re
from pathlib import Path

import pytest
from support.places import ROOT

import ggml_npu

ORDER = [
    *("errors", "ir", "wire", "qnn", "frontend", "shapes", "lower", "passes", "quant", "htp"),
    *("partition", "emulator", "cache", "runtime", "compiler", "library", "host", "tools", "cli"),
]
C_ORDER = [
    *("base", "qnn", "runtime", "cache", "compiler", "ggml", "batch", "check", "placement"),
    *("backend", "library", "preload"),
]
NATIVE = ROOT / "native"
PACKAGE = ROOT / "ggml_npu"
SOURCES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_point_upwards():
    wrong = [
        (str(path.relative_to(PACKAGE)), name)
        for path in SOURCES
        for name in imports(path)
        if name.startswith("ggml_npu.")
        and name.split(".")[1] not in ORDER[: ORDER.index(part_of(path)) + 1]
    ]
    assert not wrong


@pytest.mark.parametrize(
    "part", ["frontend", "shapes", "lower", "passes", "quant", "htp", "partition"]
)
def test_the_compiler_proper_never_touches_ctypes(part):
    names = {name for path in SOURCES if part_of(path) == part for name in imports(path)}
    assert names
    assert not {name for name in names if name.startswith("ctypes")}


def test_every_source_is_in_the_cache_key():
    identity = ""
    for path in sorted(map(str, PACKAGE.rglob("*.py"))):
        digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
        identity = hashlib.sha256((identity + digest).encode()).hexdigest()
    assert identity.encode() in Path(ggml_npu.plugin_path()).read_bytes()


def includes():
    """For each C module, named as "folder/stem", the others whose headers it includes."""
    found = {}
    for path in NATIVE.glob("*/*.[ch]"):
        module = f"{path.parent.name}/{path.stem}"
        headers = re.findall(r'#include "(.*/.*)\.h"', path.read_text())
        found[module] = found.get(module, set()) | set(headers) - {module}
    return found


def test_includes_point_upwards_and_make_no_circle():
    def rank(module):
        """os/ fails with base's statuses, and base's settings are read through os/."""
        folder = module.partition("/")[0]
        return C_ORDER.index("base" if folder == "os" else folder)

    modules = includes()
    assert "runtime/plan" in modules["runtime/resident"]
    assert not [(a, b) for a, headers in modules.items() for b in headers if rank(b) > rank(a)]
    graphlib.TopologicalSorter(modules).prepare()


def test_the_files_for_windows_use_each_other_in_no_circle():
    texts = {path.name: path.read_text() for path in NATIVE.glob("os/windows*.c")}
    homes = {
        function: name
        for name, text in texts.items()
        for function in re.findall(r"^\w[^(\n]*\b((?:os|windows)_\w+)\(", text, re.MULTILINE)
    }
    uses = {
        name: {homes[word] for word in re.findall(r"\w+", text) if word in homes} - {name}
        for name, text in texts.items()
    }
    assert "windows.c" in uses["windows_files.c"]
    graphlib.TopologicalSorter(uses).prepare()


def test_tests_share_code_only_through_support():
    tests = list((ROOT / "tests").glob("*/test_*.py"))
    folders = {path.parent.name for path in tests}
    assert not [name for path in tests for name in imports(path) if name.split(".")[0] in folders]
