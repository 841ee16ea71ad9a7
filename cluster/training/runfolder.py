"""The hidden folder inside --out where a run keeps its work, until it moves the model out."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cluster.build.resume.lock import lock_index
from cluster.build.resume.record import changed_setting
from latefleet.api.errors import InvalidArgument
from latefleet.encoder.modules.listing import MODULES
from latefleet.storage.durable import replacing, sync
from latefleet.storage.locations import open_store

RECORD = "training.json"
_RECORD_START = b'{"settings": {"--base": '
_WORK = ".training"


class RunFolder:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.path = out / _WORK
        self.start = self.path / "start"
        self.index = self.path / "index"
        self.teacher_scores = self.path / "teacher.npy"
        self.state = self.path / "state.pt"
        self.events = self.path / "events.jsonl"
        self.trained = self.path / "trained"
        self.log = self.path / "log.json"
        self._settings_file = self.path / "plan.json"

    @contextmanager
    def lock(self, overwrite: bool, note: Callable[[str], None]) -> Iterator[None]:
        """Keeps other runs out of --out. A run that fails before `begin` leaves nothing."""
        if self.out.exists() and not self.out.is_dir():
            raise InvalidArgument(f"{self.out} is a file; give --out a new or empty folder")
        with lock_index(open_store(self.out), note):
            self._check_replaceable(overwrite)
            yield

    def begin(self, settings: dict[str, Any], overwrite: bool) -> bool:
        """Returns True if an unfinished run with these settings is resumed."""
        earlier = None
        with suppress(FileNotFoundError, ValueError):
            earlier = json.loads(self._settings_file.read_bytes())
        if earlier == settings:
            for partial in self.path.glob("*.tmp"):
                partial.unlink()
            return True
        if earlier and not overwrite:
            raise InvalidArgument(
                f"cannot resume the unfinished run in {self.out}: "
                f"{changed_setting(earlier, settings)}; run it as before, or pass --overwrite to "
                "start again"
            )
        self.discard()
        self.path.mkdir()
        with replacing(self._settings_file) as file:
            file.write(json.dumps(settings).encode())
        return False

    def publish(self, model: Path, settings: dict[str, Any], log: list[dict[str, float]]) -> None:
        """Copies the model into --out. The module list goes last, so a part never loads."""
        (self.out / MODULES).unlink(missing_ok=True)
        with replacing(self.out / RECORD) as file:
            file.write(json.dumps({"settings": settings, "log": log}).encode())
        files = [path for path in model.rglob("*") if path.is_file()]
        for source in sorted(files, key=lambda path: path.name == MODULES):
            target = self.out / source.relative_to(model)
            target.parent.mkdir(exist_ok=True)
            with source.open("rb") as original, replacing(target) as file:
                shutil.copyfileobj(original, file)
        self.discard()

    def discard(self) -> None:
        if self.path.exists():
            self._settings_file.unlink(missing_ok=True)  # first, so that no remnant is resumed
            shutil.rmtree(self.path)

    def _check_replaceable(self, overwrite: bool) -> None:
        names = sorted(set(os.listdir(self.out)) - {"lost+found"})
        visible = [name for name in names if not name.startswith(".")]
        if not visible or self._settings_file.exists():
            return
        if not _is_record(self.out / RECORD):
            raise InvalidArgument(
                f"{self.out} holds other files, such as {visible[0]!r}; give --out a new or empty "
                "folder"
            )
        if not overwrite:
            raise InvalidArgument(
                f"{self.out} already holds a trained model; pass --overwrite to replace it, or "
                "choose another folder"
            )


def _is_record(path: Path) -> bool:
    """Checks the content, since a user's own data may also be called training.json."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_RECORD_START)) == _RECORD_START


def write_once(folder: Path, write: Callable[[Path], object]) -> None:
    """Fills the folder unless it exists, so that a crash leaves it whole or absent."""
    if folder.exists():
        return
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    write(draft)
    for path in draft.rglob("*"):
        sync(path)
    draft.rename(folder)
