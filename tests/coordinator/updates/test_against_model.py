"""Random writes, compactions, rebuilds, snapshots, restores and rescales, against a dictionary."""

import itertools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from coordinator import Searcher
from latefleet import DeadlineExceeded, InvalidArgument
from latefleet.api.filters import check_filter
from latefleet.index import leases, writer
from latefleet.index.reader import Index
from latefleet.index.updates.editor import LocalEditor
from latefleet.index.updates.snapshot import snapshot
from latefleet.index.updates.swap import switch_to
from latefleet.index.verification import verify_index
from tests.support.changing import DIM, built, contents, created, document, hasten, held_upsert
from tests.support.fleet import Fleet
from tests.support.shards import tokens
from tests.support.waiting import eventually

IDS = [f"d{n}" for n in range(30)] + ["é/2", "007"]
QUERY = tokens(5, DIM, 999)
ids = st.lists(st.sampled_from(IDS), max_size=12)
versions = st.tuples(st.integers(0, 8), st.sampled_from([0, 1, 6, 30]))
batches = st.dictionaries(st.sampled_from(IDS), versions, max_size=12)
patches = st.fixed_dictionaries(
    {}, optional={"n": st.integers(0, 8), "tag": st.sampled_from(["a", None])}
)


class InProcess(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.index, self.model, self.target = Path(self.folder.name, "index"), {}, None
        self.names = (Path(self.folder.name, str(n)) for n in itertools.count())
        self.backup, self.corpus, self.snapshots = None, None, next(self.names)

    @initialize(count=st.sampled_from([0, 25]), keeps_raw=st.booleans())
    def start(self, count, keeps_raw):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writer, "keeps_raw", lambda vectors: keeps_raw)
            built(self.index, count, segment_documents=10) if count else created(self.index)
        self.model = {f"d{n}": document(f"d{n}", n, n=n) for n in range(count)}
        self.restart(2)
        self.take_copies()

    @rule(shards=st.integers(1, 4))
    def restart(self, shards):
        self.target = Searcher.open(self.index, shards)

    @rule(batch=batches, elsewhere=st.booleans())
    def upsert(self, batch, elsewhere):
        documents = [document(id_, *version, n=version[0]) for id_, version in batch.items()]
        result = self.writer(elsewhere).upsert(documents)
        assert result.existed == len(batch.keys() & self.model.keys())
        self.model |= {each.id: each for each in documents}
        self.written(result)

    @rule(doomed=ids, elsewhere=st.booleans())
    def delete(self, doomed, elsewhere):
        result = self.writer(elsewhere).delete(doomed)
        assert result.existed == len(set(doomed) & self.model.keys())
        self.model = {id_: each for id_, each in self.model.items() if id_ not in doomed}
        self.written(result)

    @rule(
        batch=st.dictionaries(st.sampled_from(IDS), patches, max_size=12), elsewhere=st.booleans()
    )
    def update(self, batch, elsewhere):
        result = self.writer(elsewhere).update([{"id": i, "metadata": p} for i, p in batch.items()])
        known = batch.keys() & self.model.keys()
        assert result.existed == len(known)
        for id_ in known:
            merged = (self.model[id_].metadata | batch[id_]).items()
            kept = {key: value for key, value in merged if value is not None}
            self.model[id_] = replace(self.model[id_], metadata=kept)
        self.written(result)

    @rule(n=st.integers(0, 8), elsewhere=st.booleans())
    def delete_matching(self, n, elsewhere):
        condition = {"or": [{"n": n}, {"n": {"gt": n}, "tag": "a"}]}
        if elsewhere:
            result = self.writer(elsewhere).delete_matching(check_filter(condition))
        else:
            result = self.target.delete(filter=condition)
        doomed = {
            id_
            for id_, each in self.model.items()
            if each.metadata["n"] == n or (each.metadata["n"] > n and "tag" in each.metadata)
        }
        assert result.existed == len(doomed)
        self.model = {id_: each for id_, each in self.model.items() if id_ not in doomed}
        self.written(result)

    @rule()
    def compact(self):
        result = self.writer(elsewhere=True).compact()
        assert result.segments == min(1, len(self.model))
        self.target.search(QUERY, min_generation=result.generation)

    @rule()
    def take_copies(self):
        self.settle()
        self.corpus = dict(self.model), Index.open(self.index).generation
        self.backup = shutil.copytree(self.index, next(self.names)), self.corpus

    @rule()
    def take_a_snapshot(self):
        """Onto the last one, unless a restore has come between."""
        taken = snapshot(self.index, self.snapshots)
        assert contents(self.snapshots) == {id_: each.text for id_, each in self.model.items()}
        self.corpus = dict(self.model), taken.generation
        self.backup = self.snapshots, self.corpus

    @rule()
    def restore(self):
        self.settle()
        folder, self.corpus = self.backup
        copy = shutil.copytree(folder, next(self.names))
        self.index.rename(next(self.names))
        copy.rename(self.index)
        self.model, self.snapshots = dict(self.corpus[0]), next(self.names)
        self.follow()

    @precondition(lambda self: any(len(each.vectors) for each in self.corpus[0].values()))
    @rule(in_place=st.booleans(), keeps_writes=st.booleans())
    def rebuild(self, in_place, keeps_writes):
        """From the corpus as it was taken, with or without the writes since."""
        corpus, since = self.corpus
        documents, since = list(corpus.values()), since if keeps_writes else None
        content = documents, [each.vectors for each in documents]
        try:
            if in_place:
                choice = {"since": since, "discard_writes": not keeps_writes}
                writer.write_index(self.index, *content, overwrite=True, **choice)
            else:
                writer.write_index(other := next(self.names), *content)
                switch_to(Index.open(self.index), Index.open(other), since, not keeps_writes)
        except InvalidArgument as error:
            assert keeps_writes and "cannot be carried over" in str(error)
        if not keeps_writes:
            self.model, self.corpus = dict(corpus), (corpus, Index.open(self.index).generation)
        self.follow()

    def settle(self):
        """Until no compaction is under way."""
        self.target.close()

    def follow(self):
        self.target.refresh()

    def writer(self, elsewhere):
        return LocalEditor(Index.open(self.index)) if elsewhere else self.target

    def written(self, result):
        assert result.documents == len(self.model)
        assert self.target.search(QUERY, min_generation=result.generation).generation >= (
            result.generation
        )

    @invariant()
    def it_holds_what_the_dictionary_does(self):
        if self.target is None:
            return
        found = self.target.get(IDS, vectors=True)
        assert found == [self.model.get(id_) for id_ in IDS]
        status, scores = self.target.status(), {}
        assert status.documents == len(self.model)
        assert status.vectors == sum(len(each.vectors) for each in self.model.values())
        for each in filter(None, found):
            given = self.model[each.id].vectors
            assert np.sum(each.vectors * given, axis=1).min(initial=1) > 0.75
            scores[each.id] = (each.vectors @ QUERY.T).max(axis=0).sum() if len(given) else 0

        everything = self.target.search(QUERY, 100, exhaustive=True).hits
        assert {hit.id: hit.score for hit in everything} == pytest.approx(scores, abs=1e-3)
        assert everything == sorted(everything, key=lambda hit: (-hit.score, hit.id))
        assert self.target.search(QUERY, 100).hits == everything
        assert self.target.search(QUERY, 3, exhaustive=True).hits == everything[:3]
        assert self.target.rerank(QUERY, IDS).hits == everything
        passing = [hit for hit in everything if hit.metadata["n"] < 5]
        assert self.target.search(QUERY, 4, filter={"n": {"lt": 5}}).hits == passing[:4]
        assert self.target.count({"n": {"lt": 5}}) == len(passing)
        assert list(self.target.scan(page_size=7)) == [self.model[i] for i in sorted(self.model)]

    def teardown(self):
        if self.target is not None:
            assert verify_index(self.index).damaged == {}
        self.folder.cleanup()


class Served(InProcess):
    fleet = None

    @rule(shards=st.integers(1, 3))
    def restart(self, shards):
        self.stop()
        self.fleet = Fleet(self.index, shards)
        self.target = self.fleet.client

    @rule(shards=st.integers(1, 3), replicas=st.integers(1, 2))
    def rescale(self, shards, replicas):
        self.fleet.lay_out(shards, replicas)
        eventually(lambda: self.fleet.sync().switched)

    @rule(id_=st.sampled_from(IDS), version=versions)
    def time_out_and_delete(self, id_, version):
        with held_upsert():
            with pytest.raises(DeadlineExceeded):
                self.target.upsert([document(id_, *version, n=version[0])], timeout=0.1)
            self.delete([id_], elsewhere=False)

    def settle(self):
        """Its own compactions are off, since a copy that is taken during one may not open."""

    def follow(self):
        def shown():
            return self.fleet.server._router.view.index.manifest.header

        eventually(lambda: shown() == Index.open(self.index).manifest.header)

    def stop(self):
        if self.fleet is not None:
            self.fleet.__exit__()

    def teardown(self):
        self.stop()
        super().teardown()


def run(machine, monkeypatch, examples, steps):
    hasten(monkeypatch)
    if machine is Served:  # whose coordinator relies on the grace until its lease is written
        monkeypatch.setattr(leases, "GRACE_SECONDS", 60)
        monkeypatch.setattr(
            "coordinator.updates.compactor.Compactor.schedule", lambda compactor: None
        )
    chosen = settings(
        max_examples=examples, stateful_step_count=steps, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(machine, settings=chosen)


@pytest.mark.parametrize(("machine", "examples"), [(InProcess, 12), (Served, 4)])
def test_an_index_behaves_as_a_dictionary(monkeypatch, machine, examples):
    run(machine, monkeypatch, examples, 25)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "examples"), [(InProcess, 100), (Served, 25)])
def test_an_index_behaves_as_a_dictionary_for_long(monkeypatch, machine, examples):
    run(machine, monkeypatch, examples, 60)
