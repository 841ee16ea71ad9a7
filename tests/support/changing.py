"""Small synthetic documents to write, and what an index then holds."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest

from latefleet.api.results import Document
from latefleet.index import leases
from latefleet.index.building import IndexSettings, create_index
from latefleet.index.lookup import live_masks
from latefleet.index.reader import Index
from latefleet.index.updates import planning, policy
from latefleet.index.updates.editor import Editor, LocalEditor
from latefleet.index.writer import write_index
from tests.support.shards import tokens

DIM = 16


def document(name, version=0, length=6, **metadata):
    """Its vectors follow from its version alone, so that equal versions tie."""
    return Document(str(name), f"version {version}", metadata, tokens(length, DIM, version))


def built(location, count=40, **options):
    documents = [document(f"d{n}", n, n=n) for n in range(count)]
    write_index(location, documents, [each.vectors for each in documents], **options)
    return location


def created(location, **settings):
    create_index(location, IndexSettings(**settings), DIM)
    return location


def contents(location):
    """Each id's text, read from storage without a shard."""
    index = Index.open(location)
    found = [
        index.rows(record).document(at)
        for record, live in live_masks(index)
        for at in np.flatnonzero(live)
    ]
    assert len({each.id for each in found}) == len(found) == index.documents
    return {each.id: each.text for each in found}


def hasten(monkeypatch, pending=100):
    """Compaction and clean-up come as soon as in an index a thousand times larger."""
    monkeypatch.setattr(policy, "_PENDING_VECTORS", (pending, pending))
    monkeypatch.setattr(leases, "GRACE_SECONDS", 0)
    # With no grace, clean-up on another thread would take generations from under the writer.
    monkeypatch.setattr(LocalEditor, "_maintain_soon", LocalEditor._maintain_now)


@contextmanager
def held_upsert():
    """The next upsert stops after encoding, and has ended, either way, when the block has."""
    release, ended = threading.Event(), threading.Event()
    upserted, upsert, entered = planning.Upsert.__call__, Editor.upsert, []

    def held(*arguments):
        change = upserted(*arguments)
        release.wait(60)
        return change

    def noted(*arguments):
        entered.append(True)
        try:
            return upsert(*arguments)
        finally:
            ended.set()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning.Upsert, "__call__", held)
        patch.setattr(Editor, "upsert", noted)
        yield
        release.set()
        assert not entered or ended.wait(60)
