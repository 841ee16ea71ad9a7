"""Fails unless this environment has each dependency at the lower bound in pyproject.toml.

Where a bound cannot be met, a resolver that is asked for the lowest versions silently goes higher.
"""

import sys
import tomllib
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"] | {"llama-index": []}  # too large to install twice
    listed = chain(project["dependencies"], *extras.values())
    untested = [
        f"{each.name} is {version(each.name)}, but its lower bound is {bound.version}"
        for each in map(Requirement, listed)
        for bound in each.specifier
        if bound.operator == ">=" and version(each.name) not in SpecifierSet(f"=={bound.version}")
    ]
    if untested:
        sys.exit("\n".join(untested))


if __name__ == "__main__":
    main()
