"""Each package imports only from the packages before it in `LAYERS`."""

import ast
import importlib.util
from pathlib import Path

import torchhk

LAYERS = """
_util settings _linalg _geometry _repair _multilevel _discretisation _heat _stochastic _batching manifold batch
shapes reference signatures embedding nn io plot cli __init__ __main__
""".split()  # noqa: SIM905


def find_imported_packages(path, root):
    """Yield the top-level packages and modules of torchhk that the file at `path` imports from."""
    package = ".".join(path.relative_to(root.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{module}.{alias.name}".split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "torchhk")


def test_no_import_reaches_a_later_layer():
    root = Path(torchhk.__file__).parent
    upward_imports = set()
    for path in root.rglob("*.py"):
        relative_path = path.relative_to(root)
        layer_index = LAYERS.index(relative_path.parts[0].removesuffix(".py"))
        for name in find_imported_packages(path, root):
            if LAYERS.index(name) > layer_index:
                upward_imports.add((relative_path.as_posix(), name))
    assert upward_imports == set()
