import numpy as np
import pytest

from latefleet import Document
from latefleet.index import writer
from latefleet.index.reader import Index
from latefleet.index.updates import policy
from latefleet.index.updates.editor import Editor
from tests.support.stored_indexes import unit_vectors


def documents(name, topics, count):
    """Corpora with the same `topics` have the same clusters."""
    vectors = unit_vectors([20] * count, dim=64, seed=topics)
    return [Document(f"{name}{n}", vectors=each) for n, each in enumerate(vectors)]


@pytest.mark.parametrize("keeps_raw", [True, False])
def test_new_topics_renew_the_codebook_or_are_reported_and_more_of_the_same_are_not(
    tmp_path, monkeypatch, keeps_raw
):
    monkeypatch.setattr(writer, "keeps_raw", lambda vectors: keeps_raw)
    monkeypatch.setattr(policy, "_MIN_STRAYS", 100)
    corpus, due = documents("old", 0, 240), []
    writer.write_index(tmp_path, corpus[:200], [each.vectors for each in corpus[:200]])
    own = Editor(Index.open(tmp_path), on_due=lambda: due.append(True))
    own.upsert(corpus[200:])
    assert own.index.manifest.strays == 0 and not due and not own.index.status().advice
    own.upsert(documents("new", 1, 20))
    assert bool(due) == keeps_raw and bool(own.index.status().advice) != keeps_raw
    result = own.maintain()
    assert result.renewed == keeps_raw and ("new topics" in result.advice) != keeps_raw
    own.upsert(documents("more", 1, 40)[20:])
    assert np.sign(own.index.manifest.strays) == (not keeps_raw)
