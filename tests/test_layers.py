"""Imports run one way, as docs/architecture.md draws them."""

import ast

from oracle import ROOT

LAYERS = [
    "__main__",
    "cli",
    "report",
    "plots",
    "__init__",
    "api",
    "engine",
    "solvers checkpoints cluster",
    "model_file",
    "model passes resources",
    "backends outputs",
    "sources",
    "options record progress leftovers",
    "arrays sizes",
    "errors version",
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
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        upward += [(str(path), part) for part in imported_parts(path) if part != own and DEPTH[part] <= DEPTH[own]]
    assert not upward, upward
