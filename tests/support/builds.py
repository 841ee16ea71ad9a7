"""Builds whose steps run in the test's process, so that it can count and interrupt them."""

import io
import json
import os
from contextlib import nullcontext

import numpy as np
import pytest
from rich.console import Console

from cluster.build import sample, units
from cluster.build.driver import build_index
from cluster.build.scan import reading
from cluster.build.vectors import blocks
from cluster.runtime.progress import Progress
from latefleet.index.segment_writer import SegmentCutter
from latefleet.storage.locations import open_store
from tests.support.stored_indexes import unit_vectors
from tests.support.tiny_model import WORDS

LENGTHS = [0, 40, 3, 0, 150, 22, 61, 8, 0, 35, 90, 17, 0]
VECTORS = unit_vectors(LENGTHS)
IDS = ["007", "NA", "é/2", *(f"d{n}" for n in range(10))]


class LocalWorkers:
    device = "cpu"
    training_threads = encoder_threads = 1

    def __init__(self, before_task=lambda number: None, backwards=False):
        self.before_task, self.backwards, self.finished = before_task, backwards, []

    def run(self, queue):
        taken = []
        while taken := taken + list(iter(queue.pop, None)):
            task = taken.pop(-1 if self.backwards else 0)
            self.before_task(len(self.finished))
            result = task.step(*task.arguments)
            self.finished.append(task.step)
            yield task, result


def failing_at(number, error=KeyboardInterrupt):
    def before_task(finished):
        if finished == number:
            raise error

    return LocalWorkers(before_task)


def build(paths, root, workers=None, log=None, command=build_index, **settings):
    workers = workers or LocalWorkers()
    progress = Progress(Console(file=log or io.StringIO()))
    return command(
        paths, root, progress=progress, start_workers=lambda *_: nullcontext(workers), **settings
    )


def kill():
    raise KeyboardInterrupt


def interrupt(paths, root, at=3, **settings):
    with pytest.raises(KeyboardInterrupt):
        build(paths, root, failing_at(at), **settings)


def shrink(monkeypatch):
    """Gives a small corpus many batches, units and segments, and skips fsync, which is slow."""
    monkeypatch.setattr(units, "GIVEN_UNIT_ROWS", (100, 100))
    monkeypatch.setattr(units, "TEXT_UNIT_ROWS", (100, 100))
    monkeypatch.setattr(units, "SegmentCutter", lambda: SegmentCutter(max_documents=8))
    monkeypatch.setattr(sample, "CHUNK_VECTORS", (200, 200))
    monkeypatch.setattr(reading, "BATCH_BYTES", 180)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def stored(location, manifests=True):
    """Every file's bytes. Leave manifests out to compare builds from different inputs."""
    store = open_store(location)
    keys = (key for key in store.list() if manifests or not key.startswith("manifests/"))
    return {key: store.read(key) for key in keys}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_texts(path, lengths=(300, *range(20, 40))):
    rng = np.random.default_rng(0)
    bodies = ["", "?!", *(" ".join(rng.choice(WORDS.split(), n)) for n in lengths)]
    return write_jsonl(path, [{"id": f"t{n}", "text": t, "n": n} for n, t in enumerate(bodies)])
