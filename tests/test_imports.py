"""A package imports only from its own layer and lower ones, also inside functions and for type annotations."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "afm_tf1"
LAYERS = [
    "backend parameters demo encoding readers persistence datasets fields log",
    "graph losses",
    "runtime early_stopping",
    "training",
    "model multiclass extensions target_statistics",
    "tuning explanation recommendation serving plots model_file estimator_base estimators recommender",
    "__init__",
    "cli __main__",
]
LAYER_INDEX = {package: index for index, packages in enumerate(LAYERS) for package in packages.split()}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                root, package, *_ = *name.split("."), None
                if root == PACKAGE.name:
                    yield package if package in LAYER_INDEX else "__init__"


def test_no_package_imports_from_a_higher_layer():
    violations = [
        f"{path} imports {package}"
        for path in PACKAGE.rglob("*.py")
        for package in find_imported_packages(path)
        if LAYER_INDEX[package] > LAYER_INDEX[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert not violations
