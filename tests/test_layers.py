"""Imports run one way, as docs/architecture.md draws them."""

import ast

from oracle import ROOT, SOLVERS

LAYERS = [
    "__main__",
    "cli",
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


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "gpu_pca":
            yield [*node.module.split("."), "__init__"][1]
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".")[1] for alias in node.names if alias.name.startswith("gpu_pca."))


def test_no_module_imports_from_its_own_layer_or_above():
    upward = []
    for path in (ROOT / "gpu_pca").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        upward += [(str(path), other) for other in imported_parts(path) if other != own and DEPTH[other] <= DEPTH[own]]
    assert not upward, upward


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
