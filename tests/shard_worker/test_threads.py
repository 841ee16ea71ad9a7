import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.cores import usable_cores
from shard_worker.threads import in_parts


@given(st.integers(1, 500), st.integers(1, 40))
def test_the_parts_cover_every_item_once_and_in_order(count, least):
    parts = in_parts(range(count).__getitem__, count, least)
    assert [item for part in parts for item in part] == list(range(count))


def test_a_small_batch_stays_on_its_thread():
    assert in_parts(lambda _: threading.get_ident(), 7, 4) == [threading.get_ident()]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere threads share one priority")
@pytest.mark.parametrize("niceness", [3, 0])
def test_every_core_works_at_the_callers_priority(niceness):
    together = threading.Barrier(usable_cores(), timeout=20)

    def work(_):
        together.wait()
        return os.nice(0)

    def call():
        return os.nice(niceness), in_parts(work, usable_cores(), 1)

    with ThreadPoolExecutor(1) as caller:
        own, theirs = caller.submit(call).result()
    assert theirs == [own] * usable_cores()
