"""Imports run one way, as CONTRIBUTING.md draws them."""

import ast
from graphlib import TopologicalSorter

import pytest
from oracle import ROOT, SOLVERS

LAYERS = [
    "__main__",
    "cli",
    "bench",
    "report",
    "plots",
    "__init__",
    "api",
    "core",
    "planner",
    "solvers",
    "runtime",
    "reductions",
    "linalg",
    "backends",
    "io",
    "scratch",
    "compat cleanup settings",
    "arrays sizes pickling option prefetch",
    "errors version gpus",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


MODULES = {module_name(path): path for path in (ROOT / "gpu_pca").rglob("*.py")}


def imported_modules(path):
    """Imports inside functions count too, and so do those made only for type checking."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            choices = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            choices = [[f"{node.module}.{alias.name}", node.module] for alias in node.names]
        else:
            continue
        for names in choices:
            yield from [module for name in names for module in (name, f"{name}.__init__") if module in MODULES][:1]


def imported_parts(path):
    return {module.split(".")[1] for module in imported_modules(path)}


def test_no_module_imports_from_its_own_layer_or_above():
    upward = []
    for path in (ROOT / "gpu_pca").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        upward += [(str(path), other) for other in imported_parts(path) if other != own and DEPTH[other] <= DEPTH[own]]
    assert not upward, upward


@pytest.mark.parametrize("unit", [str, lambda module: module.rpartition(".")[0]], ids=["files", "sub-packages"])
def test_imports_make_no_cycle(unit):
    """A package's own files may stand both above and below its sub-packages, so each of those counts alone."""
    parents = {module.rsplit(".", 2)[0] for module in MODULES if module.count(".") > 1}

    def node(module):
        return module if unit(module) in parents else unit(module)

    graph = TopologicalSorter()
    for module, path in MODULES.items():
        graph.add(node(module), *({node(other) for other in imported_modules(path)} - {node(module)}))
    assert len(list(graph.static_order())) > len(LAYERS)  # raises CycleError, which names the cycle


def test_solvers_do_not_know_how_passes_are_run():
    assert not [path for path in (ROOT / "gpu_pca" / "solvers").glob("*.py") if "runtime" in imported_parts(path)]


def test_nothing_outside_the_solvers_compares_with_a_solver_s_name():
    found = []
    for path in (ROOT / "gpu_pca").rglob("*.py"):
        comparisons = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Compare)]
        constants = [node.value for one in comparisons for node in ast.walk(one) if isinstance(node, ast.Constant)]
        if "solvers" not in path.parts and path.name != "settings.py" and {*SOLVERS, "arpack"} & set(constants):
            found.append(path)
    assert not found
