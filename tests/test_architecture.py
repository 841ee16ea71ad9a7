import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["cluster", "coordinator", "shard_worker", "latefleet"]
MAX_FILES = 16


def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_modules(path):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                member = ROOT.joinpath(*node.module.split("."), alias.name)
                is_module = member.is_dir() or member.with_suffix(".py").exists()
                yield f"{node.module}.{alias.name}" if is_module else node.module


def imported_packages(path):
    return {name.partition(".")[0] for name in imported_modules(path)}


def source_folders(package):
    folders = {path.parent for path in (ROOT / package).rglob("*.py")}
    assert folders
    return sorted(folders)


@pytest.mark.parametrize("package", LAYERS[1:])
def test_imports_go_one_way(package):
    above = set(LAYERS[: LAYERS.index(package)])
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    assert [path for path in paths if above & imported_packages(path)] == []


def test_no_modules_of_the_library_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "latefleet").rglob("*.py")
    }
    imports = {name: paths.keys() & imported_modules(path) for name, path in paths.items()}
    assert "latefleet.storage.bucket" in imports["latefleet.storage.locations"]  # a lazy import
    TopologicalSorter(imports).prepare()  # raises an error that names the circle


@pytest.mark.parametrize("package", [*LAYERS, "scripts"])
def test_no_folder_has_more_than_16_source_files(package):
    counts = {folder: len(list(folder.glob("*.py"))) for folder in source_folders(package)}
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


@pytest.mark.parametrize("package", LAYERS)
def test_each_folder_has_a_docstring_that_says_what_it_is_for(package):
    paths = [folder / "__init__.py" for folder in source_folders(package)]
    assert [path for path in paths if not (path.exists() and ast.get_docstring(parsed(path)))] == []
