"""The address, the hits and a verdict always describe one search."""

import pytest

pytestmark = pytest.mark.ci
FEW = '{"n": {"lt": 9}}'


def ids(served, *arguments, **options):
    return [hit.id for hit in served.client.search(*arguments, **options).hits]


def test_a_search_survives_a_reload_going_back_and_being_opened_elsewhere(console, served):
    query, driver = "river & water #1 + caf\u00e9 50%", console.driver
    expected = ids(served, query, 3, filter={"n": {"lt": 9}}, exhaustive=True)

    def check():
        console.wait_for_hits(expected)
        values = [console.value(f"[name={name}]") for name in ("query", "k", "filter")]
        assert values == [query, "3", FEW] and console.find("[name=exhaustive]").is_selected()

    console.find("[name=exhaustive]").click()
    console.search(query, k=3, filter=FEW)
    check()
    address = driver.current_url
    assert "river" not in address.partition("#")[0]
    driver.refresh()
    check()
    console.search("upload", k=2, filter="")
    console.wait_for_hits(ids(served, "upload", 2, exhaustive=True))
    driver.back()
    check()
    driver.back()
    console.wait_for_hits([])
    assert console.value("#query") == ""
    console.open(address)
    check()


def test_a_verdict_is_about_the_hits_shown_and_one_click_applies_its_fix(console, served):
    best = ids(served, "upload", 1)
    console.search("upload", k=1, filter=FEW)
    console.wait_for("article")
    console.type("[name=filter]", "")
    console.type("#wanted", f"{best[0]}\n")
    console.wait_for("#verdict", "Lost at filter")
    console.find("#verdict button").click()
    console.wait_for_hits(best)

    ranked = ids(served, "upload", 7, exhaustive=True)
    console.type("#wanted", f"{ranked[-1]}\n")
    console.wait_for("#verdict", "Lost at rank")
    console.find("#verdict button").click()
    assert console.wait_for(".wanted .id") == ranked[-1:]
    assert console.value("[name=k]") == "7" and "k=7" in console.driver.current_url


def test_a_verdict_on_a_changed_index_brings_the_hits_up_to_date(console, served):
    console.search("toll", filter='{"late": true}')
    console.wait_for("#hits", "No document matches")
    served.client.upsert([{"id": "late", "text": "toll", "metadata": {"late": True}}])
    console.type("#wanted", "late\n")
    console.wait_for("#verdict", "It is hit 1")
    assert console.texts(".id") == ["late"]


def test_the_refresh_keeps_a_selection_even_when_the_status_changes(console, served):
    console.wait_for("#shards .state")
    for n, selected in enumerate(("#shards .state", "#shards h2")):
        console.run(
            "getSelection().selectAllChildren(document.querySelector(arguments[0]))", selected
        )
        written = served.client.upsert([{"id": f"more{n}", "text": "toll"}])
        console.wait_for("#index", f"generation {written.generation}")
        assert console.run("return getSelection().toString()") == console.texts(selected)[0]
