"""What client/pyproject.toml ships. installed.py builds the wheel, and uses it."""

import sys
import tomllib

from tests.test_architecture import ROOT, imported_modules

LIGHT, WHOLE = (
    tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT / "client", ROOT)
)


def test_the_client_has_the_version_of_the_whole():
    assert LIGHT["project"]["version"] == WHOLE["project"]["version"]


def test_its_folders_import_only_each_other_and_its_dependencies():
    shipped = LIGHT["tool"]["hatch"]["build"]["only-include"]
    own = [each.replace("/", ".") for each in shipped]
    # OpenTelemetry is imported only if the program has loaded it.
    outside = [*sys.stdlib_module_names, "grpc", "google.protobuf", "numpy", "opentelemetry"]
    allowed = tuple(f"{name}." for name in own + outside)
    paths = [path for each in shipped for path in (ROOT / each).rglob("*.py")]
    imported = {name for path in paths for name in imported_modules(path)}
    assert "grpc" in imported
    assert [name for name in imported if not f"{name}.".startswith(allowed)] == []
