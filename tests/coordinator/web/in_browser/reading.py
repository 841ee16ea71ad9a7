"""How a hit reads: its passage, its marks and their colours, its direction, and its fields."""

import json
import re

import numpy as np
import pytest

pytestmark = pytest.mark.ci
FILLER = "Of the and in for on, with a to is. " * 150
PAGE = f"\U0001f600 Search index\n{FILLER}The bridge toll error.\n{FILLER[:500]}"
ARABIC = "nginx \u0647\u0648 \u062e\u0627\u062f\u0645 \u0648\u064a\u0628 river \u062c\u062f\u0627."
METADATA = {
    "author": {"name": 'A "B"', "a.b": 1},
    "tags": [{"tag": "x"}],
    "summary": "long " * 20,
    "huge": 2**63 - 1,
    "empty": "",
    "not": 1,
}


@pytest.fixture(scope="module", autouse=True)
def documents(served):
    texts = {"page": PAGE, "word": "the zebras of", "mixed": f"{ARABIC}\nriver \u0647\u0648 water."}
    served.client.upsert(
        {"id": id_, "text": text, "metadata": {"name": id_} | (METADATA if id_ == "word" else {})}
        for id_, text in texts.items()
    )


def show(console, query, name):
    console.search(query, filter=json.dumps({"name": name}))
    console.wait_for_hits([name])


def test_a_long_document_shows_its_title_and_its_best_passage(console, served):
    show(console, "bridge toll error", "page")
    [hit] = served.client.search("bridge toll error", filter={"name": "page"}).hits
    assert console.texts("article h4") == ["\U0001f600 Search index"]
    assert console.texts(".text") == [hit.passage.text] and hit.passage.start > 4_000
    assert {"bridge", "toll", "error"} <= set(console.texts(".text mark"))
    assert console.find("article").size["height"] < 400
    while console.texts(".more"):
        console.find(".more").click()
    assert console.texts(".text") == [PAGE.partition("\n")[2]]


def test_a_long_document_that_is_one_passage_shows_the_part_that_matches(console, served):
    console.search("upload", k=100)
    [text] = console.wait_for("[data-id=long] .text")
    assert "upload" in text and len(text) < 700


def test_marks_cover_whole_words(console, served):
    show(console, "zebra", "word")
    [hit] = served.client.search("zebra", filter={"name": "word"}, explain=True).hits
    assert "z" in [match.token for match in hit.matches]
    assert "zebras" in console.texts("mark") and set(console.texts("mark")) <= set(hit.text.split())


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_marks_of_every_strength_keep_their_text_readable(console, scheme):
    def luminance(colour):
        channels = np.array(re.findall(r"[\d.]+", colour), float)
        channels /= 255 if colour.startswith("rgb(") else 1
        linear = np.where(channels > 0.04045, ((channels + 0.055) / 1.055) ** 2.4, channels / 12.92)
        return linear @ [0.2126, 0.7152, 0.0722]

    features = [{"name": "prefers-color-scheme", "value": scheme}]
    console.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    show(console, "zebra", "word")
    script = """const mark = document.querySelector("mark");
        mark.style.setProperty("--strength", arguments[0]);
        return [getComputedStyle(mark).color, getComputedStyle(mark).backgroundColor]"""
    for strength in (0, 0.5, 1):
        ink, paper = (luminance(each) + 0.05 for each in console.run(script, strength))
        assert (ink / paper if scheme == "dark" else paper / ink) >= 4.5


def test_each_line_runs_in_the_direction_of_most_of_its_words(console):
    show(console, ARABIC, "mixed")
    script = "return getComputedStyle(document.querySelector(arguments[0])).direction"
    directions = [console.run(script, each) for each in ("#query", "h4 span", ".text span")]
    assert directions == ["rtl", "rtl", "ltr"]


def test_the_placeholder_and_every_offered_filter_find_documents(console, served):
    console.wait_for("#fields button", "huge")
    paths = {"author.name", "tags.tag", "summary", "huge", "name", "n"}
    assert paths <= set(console.texts("#fields button"))
    offered = console.run("return [...document.querySelectorAll('option')].map(e => e.value)")
    for each in [console.find("[name=filter]").get_attribute("placeholder"), *offered]:
        result = served.client.search("river", filter=json.loads(each))
        assert result.hits and not result.warnings, each
    for path in ("huge", "tags.tag"):
        console.driver.find_element("xpath", f"//*[@id='fields']/button[.='{path}']").click()
    assert json.loads(console.value("[name=filter]")) == {"huge": 2**63 - 1, "tags.tag": "x"}
    console.search("river")
    console.wait_for_hits(["word"])
