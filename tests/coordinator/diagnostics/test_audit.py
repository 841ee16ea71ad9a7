import os
import sys
import threading
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coordinator import Searcher
from tests.support.fleet import Fleet
from tests.support.topics import ids
from tests.support.waiting import eventually

OPTIONS = {"metrics": ("127.0.0.1", 0), "audit": 1.0}


def scrape(fleet):
    with urlopen(f"http://{fleet.report.metrics_address}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {each.name: each.value for family in families for each in family.samples}


def test_the_metric_is_the_recall_of_the_searches_as_they_were_asked(topics):
    searcher = Searcher.open(topics.index, 2)
    settings = {"k": 4, "ncells": 1, "filter": {"whole_float": 1}}
    queries = [topics.mixed(seed) for seed in range(6)]
    kept = [
        {*ids(searcher, q, **settings)} & {*ids(searcher, q, exhaustive=True, **settings)}
        for q in queries
    ]
    with Fleet(topics.index, **OPTIONS) as fleet:
        fleet.client.search(queries[0], exhaustive=True)
        fleet.client.search(queries[0], **settings)
        fleet.client.search_batch(queries[1:], **settings)
        eventually(lambda: scrape(fleet)["lir_audit_recall_count"] == 6)
        assert scrape(fleet)["lir_audit_recall_sum"] == sum(map(len, kept)) / 4 < 6


@pytest.mark.skipif(sys.platform != "linux", reason="only there has a thread its own priority")
def test_audits_run_at_the_lowest_priority_and_no_search_waits_for_one(topics):
    with Fleet(topics.index, 1, **OPTIONS) as fleet:
        [[member]], priorities, release = fleet.members, {}, threading.Event()
        search = member.shard.search_batch

        def noted(queries, settings, *others):
            priorities[settings.exhaustive] = os.nice(0)
            if settings.exhaustive:
                release.wait(60)
            return search(queries, settings, *others)

        member.shard.search_batch = noted
        fleet.client.search(topics.query(0))
        eventually(lambda: True in priorities)
        fleet.client.search_batch([topics.query(0)] * 20)
        start = os.nice(0)  # niceness is added to the one that the tests started with, up to 19
        assert priorities == {True: min(19, start + 19), False: start}
        assert scrape(fleet)["lir_audits_skipped_total"] == 4
        release.set()
