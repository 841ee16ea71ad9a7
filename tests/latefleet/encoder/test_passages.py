import textwrap
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latefleet.encoder.passages import SIZES, PassageSizes
from latefleet.encoder.tokenization import Tokenizer

SENTENCE = "The river bridge is on the water, with a toll for the upload of a part. "
PARAGRAPH = (SENTENCE * 2).strip()
PAGE = "Search index\n" + "\n\n".join([PARAGRAPH] * 12)


@pytest.fixture(scope="module")
def tokenizer(tiny_spec):
    return Tokenizer(tiny_spec, sizes=replace(SIZES, overlap=0))


def passage_texts(tokenizer, text):
    return [text[start:end] for _, start, end in tokenizer.split(text).passages]


def words(tokenizer, text, passages):
    spans = tokenizer.document_spans(text, passages=passages)
    return [text[slice(*span)] for span in spans if span]


def test_long_text_is_cut_between_paragraphs_and_each_passage_has_the_title(tokenizer):
    first, *later = passage_texts(tokenizer, PAGE)
    assert first.startswith("Search index\n")
    assert len(later) >= 3
    assert all(text.endswith(PARAGRAPH) for text in [first, *later])
    for row in tokenizer.split(PAGE).passages:
        found = words(tokenizer, PAGE, row[None])
        assert found[:2] == ["Search", "index"]
        assert found.count("Search") == 1


@pytest.mark.parametrize("line_end", [" ", "\n", "\r\n"])
def test_a_long_paragraph_is_cut_between_sentences_however_it_is_wrapped(tokenizer, line_end):
    text = line_end.join(textwrap.wrap(SENTENCE * 40, 60))
    passages = passage_texts(tokenizer, text)
    assert len(passages) > 5
    assert all(each.startswith("The river") and each.endswith("part.") for each in passages)


def test_by_default_a_passage_repeats_the_last_sentences_of_the_one_before(tiny_encoder):
    text = "The river is on the water. " * 100
    _, starts, ends = tiny_encoder.tokenizer.split(text).passages.T
    for start, end in zip(starts[1:], ends, strict=False):
        assert text[start:end].startswith("The river")
        assert text[start:end].endswith("water.")


def test_a_heading_stays_with_the_text_under_it(tokenizer):
    text = "Search\n" + f"Upload error\n\n{SENTENCE.strip()}\n\n" * 40
    assert all(each.endswith("part.") for each in passage_texts(tokenizer, text))


def test_chinese_is_cut_at_its_own_full_stops(tokenizer):
    passages = passage_texts(tokenizer, "河上有一座桥7过桥要交费。" * 60)
    assert len(passages) > 5
    assert all(each.endswith("。") for each in passages)


def test_a_first_line_too_long_for_a_title_is_not_repeated(tokenizer):
    text = "search " * 300 + "\n" + "river " * 300
    assert words(tokenizer, text, tokenizer.split(text).passages) == text.split()


def test_a_stretch_with_no_word_is_no_passage(tokenizer):
    text = "Search\n" + "river " * 100 + "- 🍕 " * 400 + "toll " * 100
    assert all("river" in each or "toll" in each for each in passage_texts(tokenizer, text))
    assert tokenizer.split("- 🍕 " * 400).windows == []


@settings(max_examples=60)
@given(
    pieces=st.lists(
        st.sampled_from(["river", "Töll", "xyz", "桥", "7", ". ", " ", "\n", "\n\n", "\r\n", "🌊"]),
        max_size=12,
    ),
    times=st.integers(1, 60),
    size=st.integers(4, 128),
    overlap=st.integers(0, 64),
)
def test_passages_fit_and_lose_no_word_and_can_be_made_again_from_their_table(
    tiny_spec, pieces, times, size, overlap
):
    tokenizer = Tokenizer(tiny_spec, sizes=PassageSizes(size, size, overlap))
    text = "".join(pieces * times)
    windows, passages = split = tokenizer.split(text)
    assert all(len(window.ids) <= size for window in windows)
    spans = tokenizer.document_spans(text, passages=passages)
    assert len(spans) == split.count()
    assert set(spans) == set(tokenizer.document_spans(text))
    again = tokenizer.split(text, passages=passages)
    assert [each.ids.tolist() for each in again.windows] == [each.ids.tolist() for each in windows]


@pytest.mark.parametrize("unit", ["a-", "桥7", "river" + " " * 500])
def test_a_huge_text_with_no_break_is_covered_by_its_passages(tokenizer, unit):
    text = (unit * (100_000 // len(unit))).strip()
    _, starts, ends = tokenizer.split(text).passages.T
    assert (starts[0], ends[-1]) == (0, len(text))
    assert not any(text[end:start].strip() for end, start in zip(ends, starts[1:], strict=False))


@pytest.mark.parametrize(
    ("text", "truncate"), [(PARAGRAPH, None), (PAGE, 50), (PAGE, 300), ("", None)]
)
def test_short_or_truncated_text_is_one_passage(tiny_encoder, text, truncate):
    [(vectors, passages)] = tiny_encoder.encode_passages([text], truncate)
    assert passages.shape == (0, 3)
    np.testing.assert_array_equal(vectors, tiny_encoder.encode_documents([text], truncate)[0])


def test_a_passage_has_the_vectors_of_the_title_and_its_own_text(tiny_encoder):
    [(vectors, passages)] = tiny_encoder.encode_passages([PAGE])
    count, start, end = passages[-1]
    [alone] = tiny_encoder.encode_documents([f"Search index\n{PAGE[start:end]}"])
    np.testing.assert_array_equal(vectors[-count:], alone)


@pytest.mark.parametrize("text", [PAGE, PARAGRAPH, ""])
@pytest.mark.parametrize("pool", [1, 3])
def test_pooling_keeps_within_passages_and_its_sizes_need_no_model(tiny_encoder, text, pool):
    [document], split = tiny_encoder.encode_passages([text]), tiny_encoder.tokenizer.split(text)
    vectors, passages = document.pooled(pool)
    assert len(vectors) == split.count(pool)
    assert passages.dtype == np.int32
    np.testing.assert_array_equal(passages, split.pooled_passages(pool))
    if len(passages):
        last = document._replace(vectors=document.vectors[-document.passages[-1, 0] :])
        alone = last._replace(passages=document.passages[-1:]).pooled(pool)
        np.testing.assert_array_equal(vectors[-passages[-1, 0] :], alone.vectors)
