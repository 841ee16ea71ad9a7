import tempfile
from unittest.mock import patch

from numpy.testing import assert_allclose, assert_equal

from latefleet.api.specs import search_spec
from latefleet.index.reader import Index
from latefleet.index.updates.editor import Editor
from shard_worker.cache import ShardCache
from shard_worker.cuda.device import Interpreter
from tests.support.changing import DIM, built, created, document
from tests.support.interpreter import interpreted
from tests.support.shards import tokens, trace


def on_both(folder):
    index = Index.open(folder)
    with (
        patch("shard_worker.backends.choose_device", return_value="cuda"),
        patch("shard_worker.cuda.device.Gpu", return_value=Interpreter(2**34)),
    ):
        gpu = ShardCache(index, 0, 1, "cuda").newest
    return gpu, ShardCache(index, 0, 1).newest


@interpreted
def test_a_gpu_shard_with_writes_answers_as_a_cpu_shard_does():
    with tempfile.TemporaryDirectory() as folder:
        editor, query = Editor(Index.open(built(folder, 12))), tokens(6, DIM, 3)
        editor.upsert([document("a", 3, n=3), document("d5", 3, n=50), document("z", 20, n=1)])
        editor.delete(["d1"])
        gpu, cpu = on_both(folder)
        assert_equal(gpu.device[:4], "cuda")
        for spec in (
            search_spec(3),
            search_spec(3, ncells=8),
            search_spec(20, exhaustive=True),
            search_spec(20, filter={"n": {"lt": 6}}),
        ):
            expected = cpu.search(query, spec.settings, spec.scope)
            with patch("shard_worker.cpu.backend.search_batch", side_effect=AssertionError):
                found = gpu.search(query, spec.settings, spec.scope)
            assert_equal(sorted(found.ids), sorted(expected.ids))
            assert_allclose(found.scores, expected.scores, atol=0.001)
            assert trace(found).stages["host"] > 0 and "host" not in trace(expected).stages
        assert_equal(gpu.rescore([(query, ["z", "d1", "d3"])]).ids, ["d3", "z"])


@interpreted
def test_a_gpu_shard_of_an_empty_index_finds_nothing():
    with tempfile.TemporaryDirectory() as folder:
        gpu, _ = on_both(created(folder))
        assert_equal(gpu.search(tokens(2, DIM, 0), search_spec(3).settings).ids, [])
