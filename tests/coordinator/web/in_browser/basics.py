"""Hits, traces, shards and verdicts are shown, and users' text stays text."""

from coordinator.rpc.access import Access
from coordinator.rpc.tokens import parse_tokens
from tests.support.fleet import Fleet
from tests.support.texts import MARKUP, SPECIAL

TOKEN = "0123456789abcdef"


def search(console, query, only):
    console.search(query, k=100, filter=only)


def test_markup_in_documents_queries_and_errors_stays_text(console):
    search(console, "<script>window.ran=1</script> bridge", "")
    assert console.wait_for(".text", "<img") == [MARKUP]
    assert "<b>markup</b>" in console.texts(".id")
    assert '{"<i>key</i>":"<script>window.ran=1</script>"}' in console.texts("code")
    assert any(str(2**63 - 1) in each for each in console.texts("code"))
    console.find("summary").click()
    console.wait_for("details td", "<")
    assert console.driver.get_log("browser") == []
    console.type("#wanted", "<img src=x onerror=window.ran=1>\n")
    console.wait_for("#verdict .error", "<img src=x onerror=window.ran=1>")
    assert console.texts("main :is(img, script, b)") == []
    assert console.driver.execute_script("return window.ran") is None


def test_matches_are_marked_after_emoji_and_deep_in_long_texts(console, served):
    search(console, "river water upload", "")
    assert {"R\u00cdVER", "wate\u0301r", "upload"} <= set(console.wait_for("mark"))
    while console.texts(".more"):
        console.find(".more").click()
    assert {document.text for document in SPECIAL} <= set(console.texts(".text"))


def test_the_trace_the_shards_and_a_verdict_are_shown(console, served):
    search(console, "river", '{"n": {"lt": 50}}')
    expected = served.client.search("river", 100, filter={"n": {"lt": 50}}, explain=True)
    assert console.wait_for(".id") == [hit.id for hit in expected.hits]
    lanes = console.texts(".waterfall > :nth-child(3n + 1)")
    assert lanes == [*expected.trace.stages, "shard 0", "shard 1"]
    assert f"{expected.trace.bytes_read:,}" in console.texts("#trace tr:last-child td")
    assert console.wait_for("#shards .state") == ["ready", "ready"]
    console.type("#wanted", "accents\n")
    console.wait_for("#verdict", "Lost at filter")
    search(console, "river", '{"<b>N</b>": 1}')
    console.wait_for("#hits .warning", "<b>N</b>")
    search(console, "river", "{")
    console.wait_for("#hits .error", "not valid JSON")
    assert console.texts("#trace *, #verdict *") == []


def test_a_token_is_asked_for_and_a_lost_shard_shows(browser, served):
    access = Access(parse_tokens(f"read:{TOKEN}", ""))
    with Fleet(served.location, http=("127.0.0.1", 0), access=access) as fleet:
        fleet.members[1][0].server.stop(None).wait()
        browser.open(fleet.url)
        browser.wait_for("#access .error", "needs a token")
        browser.type("#token", f"{TOKEN}\n")
        browser.wait_for("#shards .state", "unavailable")
        assert not browser.find("#token").is_displayed()
