"""Tokens, TLS, a reverse proxy, and servers and shards that fail."""

import signal

import pytest

from coordinator.rpc.access import Access
from coordinator.rpc.tokens import parse_tokens
from shard_worker.rpc.secret import self_signed
from tests.support.fleet import Fleet
from tests.support.nginx import reverse_proxy

pytestmark = pytest.mark.ci
HTTP = ("127.0.0.1", 0)
TOKEN, OTHER = "0123456789abcdef", "fedcba9876543210"


def test_over_tls_a_wrong_token_is_refused_at_its_form_and_the_right_one_searches(
    browser, served, tmp_path
):
    files = [tmp_path / name for name in ("tokens", "server.crt", "server.key")]
    for file, content in zip(
        files, (f"read:{TOKEN}".encode(), *self_signed("localhost")), strict=True
    ):
        file.write_bytes(content)
    access = Access.read(*files, None)
    with Fleet(served.location, 1, http=HTTP, access=access) as fleet:
        assert fleet.url.startswith("https:")
        browser.open(f"{fleet.url}/#query=river&k=4")
        browser.wait_for("#access", "needs a token")
        for wrong, answer in ((OTHER, "was not accepted"), ("read:\u4e16", "without its role")):
            browser.type("#token", f"{wrong}\n")
            browser.wait_for("#access", answer)
            assert browser.texts("main .error, header .error") == []
        browser.type("#token", f"{TOKEN}\n")
        browser.wait_for_hits([hit.id for hit in served.client.search("river", 4).hits])
        browser.wait_for("#shards .state", "ready")
        assert not browser.find("#access").is_displayed() and browser.texts("body .error") == [""]
        assert TOKEN not in browser.driver.current_url


def test_a_tenant_is_offered_only_the_fields_of_its_own_documents(browser, served):
    served.client.upsert(
        {"id": name, "text": "toll", "metadata": {"tenant": name, f"of_{name}": 1}} for name in "ab"
    )
    access = Access(parse_tokens(f'read:{TOKEN} {{"tenant": "a"}}', ""))
    with Fleet(served.location, 1, http=HTTP, access=access) as fleet:
        browser.open(fleet.url)
        browser.wait_for("#access", "needs a token")
        browser.type("#token", f"{TOKEN}\n")
        assert sorted(browser.wait_for("#fields button")) == ["of_a", "tenant"]
        browser.search("toll")
        browser.wait_for_hits(["a"])
        assert "of_b" not in browser.driver.page_source
        assert (
            browser.texts("#trace *, #shards *") == []
            and "vectors" not in browser.texts("#index")[0]
        )


def test_behind_nginx_a_frozen_or_stopped_server_gives_no_answer(browser, served, tmp_path):
    with (
        Fleet(served.location, 1, http=HTTP) as fleet,
        reverse_proxy(tmp_path, fleet) as proxy,
    ):
        browser.open(f"{proxy.url}#query=river")
        browser.wait_for("article")
        browser.wait_for("#shards .state", "ready")

        proxy.process.send_signal(signal.SIGSTOP)  # to the browser, it is the server
        browser.search("upload")
        assert browser.texts("article, #trace *") == []
        for panel in ("#index", "#shards .state", "#hits"):
            browser.wait_for(panel, "no answer")
        assert browser.texts("#shards .ready") == []
        proxy.process.send_signal(signal.SIGCONT)
        browser.wait_for_hits([hit.id for hit in served.client.search("upload").hits])
        browser.wait_for("#shards .state", "ready")

        fleet.server.web.stop().result()
        browser.search("water")
        browser.wait_for("#hits .error", "A proxy replied in its place, with 502")
        proxy.process.kill()
        browser.search("river")
        browser.wait_for("#hits .error", "no answer from the server. It may be stopped")


def test_a_dead_shard_is_named_and_one_click_searches_the_others(browser, served):
    with Fleet(served.location, http=HTTP) as fleet:
        fleet.members[1][0].server.stop(None).wait()
        browser.open(f"{fleet.url}/#query=river")
        assert browser.wait_for("#hits .error") == ["Shard 1 is unavailable. Try again shortly."]
        browser.find("#hits button").click()
        browser.wait_for("#hits .warning", "shard 1 was not searched")
        partial = fleet.client.search("river", allow_partial=True)
        assert browser.texts(".id") == [hit.id for hit in partial.hits]
        assert browser.find("[name=allow_partial]").is_selected()
