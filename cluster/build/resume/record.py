"""The record of an unfinished build, from which the same command resumes it."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from cluster.build.resume.workfolder import WorkFolder
from latefleet.index.history import generations
from latefleet.index.manifest import WORK
from latefleet.storage.checksums import json_digest
from latefleet.storage.groups import ZarrGroup
from latefleet.storage.store import Store

Inputs = Sequence[Sequence[str]]  # each input's path, and a digest of what it held
GROUPS = "groups"  # the subfolder that lists the codebook and segments already written
_RECORD = f"{WORK}/plan.json"


@dataclass(frozen=True, slots=True)
class BuildRecord:
    work: WorkFolder
    began: int  # the index's newest generation when the build began, or 0
    since: int  # writes after this generation are replayed; a restart does not change it
    settings: dict[str, Any]  # by flag name, for error messages
    inputs: Inputs | None = None  # set once the corpus has been cut into units
    unknown_tokens: float | None = None  # their share of the text's tokens; set with `inputs`
    since_was_given: bool = False  # whether the user gave `since`, with --since
    stored: dict[str, Any] | None = None  # the generation that is read, if the corpus is an index

    @classmethod
    def begin(cls, store: Store, newest: int, since: int, settings: dict[str, Any]) -> Self:
        record = cls(WorkFolder(store, uuid.uuid4().hex), newest, since, settings)
        # The commit also creates a file exclusively, so storage that cannot do so fails early.
        store.create(_RECORD, record._content())
        return record

    @classmethod
    def find(cls, store: Store) -> Self | None:
        try:
            stored = json.loads(store.read(_RECORD))
            return cls(WorkFolder(store, stored.pop("folder")), **stored)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def amended(self, **changes: Any) -> Self:
        """Saves a changed copy, and returns it."""
        record = replace(self, **changes)
        self.work.store.write(_RECORD, record._content())
        return record

    def restarted(self, newest: int, settings: dict[str, Any]) -> Self:
        """Discards the saved work, and starts again in a new work folder.

        If an index exists, a generation may use the codebook and segments already written, so those
        are left for maintenance to remove.
        """
        store = self.work.store
        files = () if generations(store) else self.work.files(GROUPS)
        groups = [ZarrGroup.from_json(self.work.load_json(file)) for file in files]
        work = WorkFolder(store, uuid.uuid4().hex)
        record = self.amended(work=work, began=newest, settings=settings, inputs=None)
        for prefix in (self.work.key(""), *(group.path for group in groups)):
            store.delete_tree(prefix)
        return record

    def has_costly_work(self) -> bool:
        return bool(self.work.files(GROUPS) or self.work.files("encoded"))

    def end(self) -> None:
        """Deletes the record first, so that a half-deleted work folder is never resumed."""
        self.work.store.delete([_RECORD])
        self.work.store.delete_tree(WORK)

    def abandon(self, is_in_place: bool) -> None:
        """Drops the build after bad input, so that a corrected command is not refused."""
        newest = max(generations(self.work.store), default=0)
        if (
            0 < self.since < newest and not is_in_place
        ):  # the record must survive, to say which writes to replay
            self.restarted(newest, self.settings)
        else:
            self.end()

    def _content(self) -> bytes:
        stored = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return json.dumps(stored | {"folder": self.work.name}).encode()


def source_digest(settings: dict[str, Any], inputs: Inputs | None = None) -> str:
    """The manifest's digest of a build's settings and inputs. Without `inputs`, its prefix."""
    digests = "" if inputs is None else json_digest([digest for _, digest in inputs])
    return f"{json_digest(settings)}-{digests}"


def changed_setting(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for name in new | old:
        if old.get(name) != new.get(name):
            return f"{name} was {old.get(name)} and is now {new.get(name)}"
    return None


def changed_input(old: Inputs, new: Inputs) -> str | None:
    """The path of an input that was changed, added or removed. A moved file does not count."""
    if [digest for _, digest in old] == [digest for _, digest in new]:
        return None
    for ours, theirs in ((new, old), (old, new)):
        known = {digest for _, digest in theirs}
        for path, digest in ours:
            if digest not in known:
                return path
    return "the order of the inputs"
