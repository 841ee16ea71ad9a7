import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.batching import QueryBatcher

QUERIES = [f"river {number}" for number in range(40)]


class Gated:
    """The real encoder, with its passes recorded and held until the gate opens."""

    def __init__(self, encoder, failing_pass=None):
        self.encoder, self.failing_pass = encoder, failing_pass
        self.tokenizer, self.batch_tokens = encoder.tokenizer, 4 * 32
        self.gate, self.passes = threading.Event(), []
        self.submit = partial(ThreadPoolExecutor(1).submit, self.encode_windows)

    def encode_windows(self, windows):
        self.passes.append(len(windows))
        assert self.gate.wait(30)
        if len(self.passes) == self.failing_pass:
            raise MemoryError
        return self.encoder.encode_windows(windows)


def queue_up(gated, texts):
    batcher = QueryBatcher(gated)
    futures = list(map(batcher.submit, texts))
    gated.gate.set()
    wait(futures, 30)
    return futures


def test_a_lone_caller_starts_at_once_and_those_behind_it_share_bounded_batches(tiny_encoder):
    gated = Gated(tiny_encoder)
    futures = queue_up(gated, QUERIES[:7])
    assert gated.passes == [1, 4, 2]
    results = [future.result() for future in futures]
    np.testing.assert_array_equal(results, tiny_encoder.encode_queries(QUERIES[:7]))


def test_a_failed_pass_fails_only_its_first_caller(tiny_encoder):
    futures = queue_up(Gated(tiny_encoder, failing_pass=2), QUERIES[:4])
    assert [future.exception() is None for future in futures] == [True, False, True, True]


def test_a_cancelled_query_is_not_encoded_and_stops_no_other(tiny_encoder):
    batcher = QueryBatcher(gated := Gated(tiny_encoder))
    running, waiting, last = map(batcher.submit, QUERIES[:3])
    assert running.cancel() and waiting.cancel()
    gated.gate.set()
    np.testing.assert_array_equal(last.result(30), tiny_encoder.encode_queries(QUERIES[2:3])[0])
    assert gated.passes == [1, 1]


def test_under_load_each_caller_gets_its_own_vectors_or_its_own_error(tiny_encoder):
    batcher = QueryBatcher(tiny_encoder)
    requests = [(text, maxlen) for text in QUERIES for maxlen in (None, 8, 1)] * 3
    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(batcher.submit, *request) for request in requests]
    for (text, maxlen), future in zip(requests, futures, strict=True):
        if maxlen == 1:
            with pytest.raises(InvalidArgument, match="query_maxlen"):
                future.result()
        else:
            expected = tiny_encoder.encode_queries([text], maxlen)[0]
            np.testing.assert_array_equal(future.result().result(30), expected)


def test_a_pass_that_cannot_start_fails_its_caller_and_stops_no_other(tiny_encoder):
    batcher = QueryBatcher(tiny_encoder)
    with patch.object(tiny_encoder, "submit", side_effect=RuntimeError("no new thread")):
        assert isinstance(batcher.submit("river").exception(30), RuntimeError)
    assert len(batcher.submit("river").result(30)) == 32
