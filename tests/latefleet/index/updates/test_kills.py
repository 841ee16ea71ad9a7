"""A writer is killed with SIGKILL, at random moments and at random steps of its file work."""

import itertools
import os
import random
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from coordinator import Searcher
from latefleet.api.filters import check_filter
from latefleet.index import leases
from latefleet.index.manifest import manifest_key
from latefleet.index.reader import Index
from latefleet.index.updates.editor import LocalEditor
from latefleet.index.updates.snapshot import snapshot
from latefleet.index.verification import verify_index
from tests.support.changing import DIM, contents, created, document, hasten
from tests.support.shards import tokens
from tests.support.stored_indexes import files_of

KILLS = 200
KINDS = ("delete", "upsert", "upsert", "update", "upsert") * 3 + ("delete_matching",)
STEPS = ("open", "os.link", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


def batch(number):
    return random.Random(number).sample([f"d{n}" for n in range(20 + number // 4)], 5)


def after(state, number):
    """Each id's text and tag, once write `number` is made. Its number says what kind it is."""
    ids, kind, tag = batch(number), KINDS[number % len(KINDS)], number % 3
    if kind == "upsert":
        return state | dict.fromkeys(ids, (f"version {number}", tag))
    if kind == "update":
        return state | {id_: (state[id_][0], tag) for id_ in ids if id_ in state}
    if kind == "delete":
        return {id_: each for id_, each in state.items() if id_ not in ids}
    return {id_: each for id_, each in state.items() if each[1] != tag}


def write(editor, number):
    ids, kind, tag = batch(number), KINDS[number % len(KINDS)], number % 3
    if kind == "upsert":
        editor.upsert([document(id_, number, tag=tag) for id_ in ids])
    elif kind == "update":
        editor.update([{"id": id_, "metadata": {"tag": tag}} for id_ in ids])
    elif kind == "delete":
        editor.delete(ids)
    else:
        editor.delete_matching(check_filter({"tag": tag}))


def copy_of(location):
    return location.with_name("copy")


def held(searcher):
    return {each.id: (each.text, each.metadata["tag"]) for each in searcher.scan()}


def write_until_killed(location, first, acknowledgements, steps, copies):
    editor, counter = LocalEditor(Index.open(location)), itertools.count()

    def die(event, arguments):
        if event in STEPS and next(counter) == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die)
    if copies:
        snapshot(location, copy_of(location))
    for number in itertools.count(first):
        write(editor, number)
        os.write(acknowledgements, b".")


def kill_writers(location):
    hasten(pytest.MonkeyPatch(), pending=200)
    leases.LEASE_SECONDS = -1  # or killed writers would hold clean-up back
    chance, state, done, unacknowledged = random.Random(0), {}, 1, 0
    write(LocalEditor(Index.open(created(location))), done)  # loads the kernels, for every fork
    state = after(state, done)
    LocalEditor(Index.open(location)).delete_matching(check_filter({"tag": 9}))
    snapshot(location, copy_of(location))
    for kill in range(KILLS):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                steps = int(chance.expovariate(1 / 60)) if kill % 2 else -1
                write_until_killed(location, done + 1, writing, steps, kill % 20 == 1)
            finally:
                os._exit(1)
        os.close(writing)
        chance.random()
        if not kill % 2:
            select.select([reading], [], [])  # so that a loaded machine gets as far
            time.sleep(chance.uniform(0, 0.015))
            os.kill(pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        for _ in os.read(reading, 2**16):
            state, done = after(state, done + 1), done + 1
        os.close(reading)
        searcher = Searcher.open(location)
        if (found := held(searcher)) != state:  # then the write in flight landed, whole
            state, done, unacknowledged = after(state, done + 1), done + 1, unacknowledged + 1
            assert found == state
        hits = searcher.search(tokens(3, DIM, 0), 10_000).hits
        assert {hit.id: (hit.text, hit.metadata["tag"]) for hit in hits} == state
        assert searcher.count({"tag": 0}) == sum(tag == 0 for _, tag in state.values())
        assert contents(copy_of(location))
    history = itertools.accumulate(range(1, done + 1), after, initial={})
    assert held(Searcher.open(copy_of(location))) in history
    assert verify_index(copy_of(location)).damaged == {}
    assert verify_index(location).damaged == {}
    # The last writer may have left a log file, which stays as long as the generation it was for.
    LocalEditor(Index.open(location)).upsert([document("last", tag=0)])
    LocalEditor(Index.open(location)).compact()
    left = {name for name in files_of(location) if not name.endswith(".tmp")}
    index = Index.open(location)
    assert left == {*index.manifest.files(), manifest_key(index.generation)}
    print(done, unacknowledged, Index.open(location).manifest.folded)


def test_200_kills_lose_no_acknowledged_write_and_leave_the_index_readable(tmp_path):
    # In a process of its own, since this one has threads that a fork would not survive.
    program = f"from {__name__} import *; kill_writers(Path(sys.argv[1]))"
    options = {"cwd": Path(__file__).parents[4], "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "index"], **options)
    writes, unacknowledged, folded = map(int, output.split())
    assert writes > 100 and unacknowledged > 0 and folded > 50
