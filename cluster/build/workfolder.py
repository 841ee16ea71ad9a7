"""The hidden folder inside an index where a build keeps finished work until its commit."""

import fcntl
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cluster.build.corpus import first_difference
from cluster.build.units import Unit
from latefleet.errors import DamagedIndex, InvalidArgument
from latefleet.index.durable import replacing, sync
from latefleet.index.groups import Group
from latefleet.index.manifest import WORK

Kind = Literal["documents", "encoded", "sample", "compressed"]
_PLAN = "plan.json"


@dataclass(frozen=True, slots=True)
class WorkFolder:
    """Where one planned build keeps its files. A file exists only once it is complete.

    Its name is random, so that a worker that outlives a killed build cannot write into the next.
    """

    path: Path

    def file(self, unit: Unit, kind: Kind) -> Path:
        return self.path / f"units-{unit.segment}" / f"{unit.number}.{kind}.npz"

    def has(self, unit: Unit, kind: Kind) -> bool:
        return self.file(unit, kind).exists()

    def save(self, unit: Unit, kind: Kind, arrays: Mapping[str, Any]) -> None:
        with replacing(self.file(unit, kind)) as file:
            np.savez(file, **arrays)

    def load(self, unit: Unit, kind: Kind, name: str) -> np.ndarray:
        path = self.file(unit, kind)
        try:
            with path.open("rb") as file:
                return np.load(file)[name]
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise DamagedIndex(
                f"{path} is damaged ({error}); delete {self.path.parent} and build again"
            ) from None

    def drop(self, units: Iterable[Unit], kind: Kind) -> None:
        for unit in units:
            self.file(unit, kind).unlink(missing_ok=True)

    def record(self, name: str, group: Group) -> None:
        """Mark a staged group as finished."""
        with replacing(self.path / f"{name}.json") as file:
            file.write(json.dumps(asdict(group)).encode())

    def staged(self, name: str) -> Group | None:
        path = self.path / f"{name}.json"
        return Group.from_json(json.loads(path.read_bytes())) if path.exists() else None

    def holds_costly_work(self) -> bool:
        return self.staged("codebook") is not None or any(self.path.glob("units-*/*.encoded.npz"))


@dataclass(frozen=True, slots=True)
class Plan:
    settings: dict[str, Any]
    inputs: list[tuple[str, str]]
    work: WorkFolder
    units: list[Unit]

    def difference(self, settings: dict[str, Any], inputs: list[tuple[str, str]]) -> str | None:
        """What keeps a build with these settings and inputs from resuming this one."""
        for name, value in settings.items():
            if self.settings.get(name) != value:
                return f"{name} was {self.settings.get(name)} and is now {value}"
        changed = first_difference(self.inputs, inputs)
        return changed and f"{changed} differs from what it read"


@contextmanager
def claim(root: Path) -> Iterator[None]:
    """Hold the index's folder against other builds. A build that fails early leaves nothing."""
    is_new = not root.exists()
    root.mkdir(parents=True, exist_ok=True)
    sync(root.parent)
    # The lock is on the folder itself, so it needs no file and ends with this process.
    descriptor = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgument(
                f"another build is writing to {root}; wait for it to end, or stop it"
            ) from None
        try:
            _discard_leftovers(root)
            yield
        finally:
            _discard_leftovers(root)
            if is_new:
                with suppress(OSError):  # it is removed only if empty
                    root.rmdir()
    finally:
        os.close(descriptor)


def write_plan(
    root: Path,
    settings: dict[str, Any],
    inputs: list[tuple[str, str]],
    packed_units: Iterable[tuple[Unit, dict[str, np.ndarray]]],
) -> Plan:
    """Save every unit's documents, and last the plan, which makes the folder one to resume."""
    (root / WORK).mkdir()
    plan = Plan(settings, inputs, WorkFolder(root / WORK / uuid.uuid4().hex), [])
    for unit, documents in packed_units:
        plan.work.file(unit, "documents").parent.mkdir(parents=True, exist_ok=True)
        plan.work.save(unit, "documents", documents)
        plan.units.append(unit)
    stored = {
        "settings": settings,
        "inputs": inputs,
        "folder": plan.work.path.name,
        "units": [astuple(unit) for unit in plan.units],
    }
    draft = plan.work.path / _PLAN
    with replacing(draft) as file:
        file.write(json.dumps(stored).encode())
    # The commit needs hard links, so a file system without them fails here and not at the end.
    os.link(draft, root / WORK / _PLAN)
    for folder in (root / WORK, root):
        sync(folder)
    return plan


def read_plan(root: Path) -> Plan | None:
    try:
        stored = json.loads((root / WORK / _PLAN).read_bytes())
        work = WorkFolder(root / WORK / stored["folder"])
        units = [Unit(*unit) for unit in stored["units"]]
        return Plan(stored["settings"], stored["inputs"], work, units)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def discard(root: Path) -> None:
    if (root / WORK).exists():
        # The plan goes first, so that a half-deleted folder is never resumed.
        (root / WORK / _PLAN).unlink(missing_ok=True)
        shutil.rmtree(root / WORK)


def _discard_leftovers(root: Path) -> None:
    """Remove a work folder that was never planned to the end, or whose build has committed."""
    plan = read_plan(root)
    if plan is None:
        discard(root)
