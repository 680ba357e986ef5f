"""Imports point down the table in CONTRIBUTING.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_imports_point_down():
    table = re.findall(
        r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.M
    )
    package = ROOT / "optax_rms"
    files = [path for path in package.rglob("*.py") if path != package / "__init__.py"]
    layer_of = {path: path.relative_to(package).parts[0].removesuffix(".py") for path in files}
    assert set(layer_of.values()) == set(table)
    for path, layer in layer_of.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("optax_rms"):
                for name in node.names:
                    imported = f"{node.module}.{name.name}".split(".")[1]
                    assert table.index(imported) >= table.index(layer), (path, node.module)
