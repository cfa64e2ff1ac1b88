"""Folders are layers, imports run one way, and qnn_exec enters sharedmem by its two doors."""

import ast
import graphlib
import importlib.util

import pytest
from support import PROJECT

from sharedmem import runtime

# Lowest first. Other modules at a package's top stand above the folders, and below the command line.
LAYERS = {
    "sharedmem": [
        "_core",
        "_convert",
        "_text",
        "_exports",
        "_os",
        "_fork",
        "_context_manager",
        "_interop",
        "_profiling",
        "_memory",
        "_frames",
        "_pickling",
        "_ipc",
        "_diagnostics",
        "*",
        "runtime",
    ],
    "qnn_exec": [
        *["_core", "_declarations", "_log", "_weak"],
        *[
            "_os",
            "_storage",
            "_model",
            "_qnn",
            "_onnx",
            "_compiler",
            "_formats",
            "_run",
            "_verify",
            "_entry",
            "_frontends",
            "*",
            "_cli",
            "__main__",
        ],
    ],
}


def modules_of(package):
    paths = [path for path in (PROJECT / package).rglob("*.py*") if path.suffix in (".py", ".pyi")]
    return {".".join(path.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


MODULES = {**modules_of("sharedmem"), **modules_of("qnn_exec")}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in MODULES.items()}


def imports_of(name, tree):
    """Each of our modules that it imports, also inside functions and for type checking, with the name taken."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source in MODULES else ():
                whole = f"{source}.{alias.name}"
                yield (whole, "") if whole in MODULES else (source, alias.name)


def height(name):
    package, _, rest = name.partition(".")
    layers, top = LAYERS[package], rest.partition(".")[0]
    return list(LAYERS).index(package), layers.index(top if top in layers else "*")


def is_door(name, target, taken):
    """Besides the two interfaces, the packages share two helper modules, and the command has its diagnostics."""
    if target == "sharedmem.runtime":
        return taken in ("", *runtime.__all__)
    if target == "sharedmem._diagnostics":
        return name.startswith("qnn_exec._cli")
    return target in ("sharedmem", "sharedmem._text", "sharedmem._exports") and (
        taken == "__version__" or not taken.startswith("_")
    )


def wrong_imports(name, tree):
    for target, taken in imports_of(name, tree):
        crosses = name.startswith("qnn_exec") and target.startswith("sharedmem")
        if (crosses and not is_door(name, target, taken)) or height(target) > height(name):
            yield target
    for node in ast.walk(tree) if name.startswith("qnn_exec") else ():
        is_of_runtime = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "runtime"
        if is_of_runtime and node.attr not in runtime.__all__ and hasattr(runtime, node.attr):
            yield f"runtime.{node.attr}"


def test_imports_run_one_way_and_through_the_doors():
    assert {name: wrong for name, tree in TREES.items() if (wrong := list(wrong_imports(name, tree)))} == {}


def test_no_import_cycle():
    graph = {name: {target for target, _ in imports_of(name, tree)} for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_every_folder_has_a_layer():
    folders = {name for name, path in MODULES.items() if path.stem == "__init__" and name.count(".") == 1}
    assert [name for name in folders if name.split(".")[1] not in LAYERS[name.split(".")[0]]] == []


def imports_onnx(tree):
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    names = (
        getattr(node, "module", None) or alias.name
        for node in imports
        for alias in node.names
        if not getattr(node, "level", 0)
    )
    return any(name.partition(".")[0] in ("onnx", "onnx_ir") for name in names)


def test_only_the_onnx_package_imports_onnx():
    assert {".".join(name.split(".")[:2]) for name, tree in TREES.items() if imports_onnx(tree)} == {"qnn_exec._onnx"}
    assert all(imports_onnx(ast.parse(line)) for line in ("def f(): import onnx_ir as ir", "from onnx.helper import x"))


def test_no_module_assigns_into_another():
    def assigned(name, tree):
        nodes = list(ast.walk(tree))
        imported = {
            alias.asname or alias.name for n in nodes if isinstance(n, ast.ImportFrom) and n.level for alias in n.names
        }
        stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        return [f"{name}: {node.value.id}.{node.attr}" for node in stores if getattr(node.value, "id", "") in imported]

    assert [found for name, tree in TREES.items() for found in assigned(name, tree)] == []
    assert assigned("planted", ast.parse("from . import lower; lower.hook = print"))


def private_attributes(trees, with_self):
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            if not with_self or isinstance(node.ctx, ast.Store):
                yield node.attr
        elif with_self and isinstance(node, ast.FunctionDef | ast.AnnAssign):
            yield getattr(node, "name", None) or getattr(node.target, "id", "")


def test_qnn_exec_touches_no_private_attribute_of_sharedmem():
    ours, theirs = ([tree for name, tree in TREES.items() if name.startswith(p)] for p in ("qnn_exec", "sharedmem"))
    borrowed = set(private_attributes(ours, False)) - set(private_attributes(ours, True))
    assert borrowed & {*private_attributes(theirs, True), *LAYERS["sharedmem"]} == set()


@pytest.mark.parametrize(
    "line",
    [
        "from sharedmem import _core",
        "from sharedmem._memory.buffer import Buffer",
        "def later(): from .._run import graph",
        "import qnn_exec",
        "from sharedmem.runtime import columns",
        "runtime.probe_provider('memfd')",
        "from sharedmem._diagnostics import read_report",
    ],
)
def test_a_planted_import_is_caught(line):
    assert list(wrong_imports("qnn_exec._model.specs", ast.parse(line)))
