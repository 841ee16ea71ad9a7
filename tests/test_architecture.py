import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["cluster", "coordinator", "shard_worker", "latefleet"]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", LAYERS[1:])
def test_imports_go_one_way(package):
    above = set(LAYERS[: LAYERS.index(package)])
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    assert [path for path in paths if above & set(imported_packages(path))] == []
