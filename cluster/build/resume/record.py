"""The record of an unfinished build, by which the same command finds its work again."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from cluster.build.resume.workfolder import WorkFolder
from latefleet.index.history import generations
from latefleet.index.manifest import WORK
from latefleet.storage.checksums import new_hash
from latefleet.storage.groups import ZarrGroup
from latefleet.storage.store import Store

Inputs = Sequence[Sequence[str]]  # each input's path, and a digest of what it held
GROUPS = "groups"  # the work folder's records of the groups that it has put into the index
_RECORD = f"{WORK}/plan.json"


@dataclass(frozen=True, slots=True)
class BuildRecord:
    work: WorkFolder
    began: int  # the index's newest generation then, or 0
    since: int  # writes after this one are kept; it outlasts restarts
    settings: dict[str, Any]  # by the names that users know
    inputs: Inputs | None = None  # known once it is planned
    unknown_tokens: float | None = None  # their share of a text, once it is planned
    is_dated: bool = False  # `since` is the user's word

    @classmethod
    def begin(
        cls, store: Store, newest: int, since: int, settings: dict[str, Any]
    ) -> "BuildRecord":
        record = cls(WorkFolder(store, uuid.uuid4().hex), newest, since, settings)
        # As the commit will, so that storage that cannot do this fails now and not at the end.
        store.create(_RECORD, record._content())
        return record

    @classmethod
    def find(cls, store: Store) -> "BuildRecord | None":
        try:
            stored = json.loads(store.read(_RECORD))
            return cls(WorkFolder(store, stored.pop("folder")), **stored)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def amended(self, **changes: Any) -> "BuildRecord":
        record = replace(self, **changes)
        self.work.store.write(_RECORD, record._content())
        return record

    def restarted(self, newest: int, settings: dict[str, Any]) -> "BuildRecord":
        """In an index, a generation may share the old groups, so they are left to clean-up."""
        store = self.work.store
        files = () if generations(store) else self.work.files(GROUPS)
        groups = [ZarrGroup.from_json(self.work.load_json(file)) for file in files]
        work = WorkFolder(store, uuid.uuid4().hex)
        record = self.amended(work=work, began=newest, settings=settings, inputs=None)
        for prefix in (self.work.key(""), *(group.path for group in groups)):
            store.delete_tree(prefix)
        return record

    def changed_setting(self, settings: dict[str, Any]) -> str | None:
        for name, value in settings.items():
            if self.settings.get(name) != value:
                return f"{name} was {self.settings.get(name)} and is now {value}"
        return None

    def has_costly_work(self) -> bool:
        return bool(self.work.files(GROUPS) or self.work.files("encoded"))

    def end(self) -> None:
        """The record goes first, so that a half-deleted folder is never resumed."""
        self.work.store.delete([_RECORD])
        self.work.store.delete_tree(WORK)

    def abandon(self) -> None:
        """After a mistake, so that the corrected command is not refused as a change."""
        newest = max(generations(self.work.store), default=0)
        if 0 < self.since < newest:  # it must remember which writes to keep
            self.restarted(newest, self.settings)
        else:
            self.end()

    def _content(self) -> bytes:
        stored = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return json.dumps(stored | {"folder": self.work.name}).encode()


def source_digest(settings: dict[str, Any], inputs: Inputs | None = None) -> str:
    """What an index records of its origin. Without `inputs`, how that begins."""
    digests = "" if inputs is None else _digest([digest for _, digest in inputs])
    return f"{_digest(settings)}-{digests}"


def first_difference(old: Inputs, new: Inputs) -> str | None:
    """The path of an input that was changed, added or removed. One that only moved is the same."""
    if [digest for _, digest in old] == [digest for _, digest in new]:
        return None
    for ours, theirs in ((new, old), (old, new)):
        known = {digest for _, digest in theirs}
        for path, digest in ours:
            if digest not in known:
                return path
    return "the order of the inputs"


def _digest(value: Any) -> str:
    return new_hash(json.dumps(value).encode()).hexdigest()
