import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.tokenization import MAX_QUERY_CHARACTERS, Tokenizer
from tests.support.tiny_model import SPECIAL

QUERY, DOCUMENT, CLS, SEP, MASK = map(
    SPECIAL.index, ["[unused0]", "[unused1]", "[CLS]", "[SEP]", "[MASK]"]
)


@pytest.fixture(scope="module")
def tokenizer(tiny_spec):
    return Tokenizer(tiny_spec)


def test_a_short_query_is_padded_with_masks_that_nothing_attends_to(tokenizer):
    window = tokenizer.query("river?")
    assert window.ids[[0, 1, 4]].tolist() == [CLS, QUERY, SEP]
    assert window.ids[5:].tolist() == [MASK] * 27
    assert window.attended == 5
    assert window.kept.all()


def test_a_long_query_keeps_every_token_up_to_the_models_limit(tokenizer):
    assert len(tokenizer.query("river " * 125).ids) == 128
    with pytest.raises(InvalidArgument, match=r"129 tokens.*at most 128"):
        tokenizer.query("river " * 126)


@pytest.mark.parametrize("words", [1, 37, 500])
def test_query_maxlen_cuts_and_pads_to_exactly_that_length(tokenizer, words):
    window = tokenizer.query("river " * words, query_maxlen=40)
    assert len(window.ids) == 40
    assert window.ids[window.attended - 1] == SEP


@pytest.mark.parametrize(
    ("text", "query_maxlen", "cause"),
    [
        ("", None, "empty"),
        (" \t\n", None, "empty"),
        ("\u200b\x00", 32, "empty"),
        ("a\ud800", None, r"character 2 is the lone surrogate U\+D800"),
        pytest.param("a" * (MAX_QUERY_CHARACTERS + 1), 32, "characters", id="huge"),
        (None, None, "must be a string"),
        ("river", 3, "query_maxlen"),
        ("river", 129, "query_maxlen"),
        ("river", 32.0, "query_maxlen"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(tokenizer, text, query_maxlen, cause):
    with pytest.raises(InvalidArgument, match=cause):
        tokenizer.query(text, query_maxlen)


@pytest.mark.parametrize("token", ["[SEP]", "[MASK]", "[CLS]", "[unused0]", "[PAD]"])
def test_a_special_token_in_the_text_stays_text(tokenizer, token):
    (window,) = tokenizer.document(f"a {token} a")
    assert window.ids[2:-1].min() >= len(SPECIAL)
    assert tokenizer.query(token).attended > 4


@given(
    words=st.lists(st.sampled_from(["river", "toll", "x", ","]), max_size=8),
    times=st.integers(0, 200),
)
def test_windows_are_few_and_balanced_and_hold_every_token_in_order(tokenizer, words, times):
    windows = tokenizer.document(" ".join(words * times))
    expected = [tokenizer.query(word).ids[2] for word in words] * times
    assert np.concatenate([window.ids[2:-1] for window in windows]).tolist() == expected
    sizes = [len(window.ids) for window in windows]
    assert max(sizes) <= min(128, min(sizes) + 1)
    assert len(windows) == max(1, -(-len(expected) // 125))
    assert all(window.ids[[0, 1, -1]].tolist() == [CLS, DOCUMENT, SEP] for window in windows)


def test_truncate_counts_the_special_tokens(tokenizer):
    assert [tokenizer.split(text, 20).count() for text in ("river " * 500, "river")] == [20, 4]
    with pytest.raises(InvalidArgument, match="truncate"):
        tokenizer.document("river", truncate=0)


def test_spans_count_characters_whatever_the_accents_and_emoji(tokenizer):
    text = "🌊 Rivér, \u200btoll: a\u0300 𠀀 water"
    every, stored = (
        [span and text[slice(*span)] for span in tokenizer.document_spans(text, keep_unreadable=k)]
        for k in (True, False)
    )
    assert every == [None, None, "🌊", "Rivér", "toll", "a\u0300", "𠀀", "water", None]
    assert stored == [None, None, "Rivér", "toll", "a\u0300", "water", None]


@given(
    words=st.lists(st.sampled_from(["river", "Töll", "🌊", ","]), max_size=8),
    times=st.integers(0, 60),
    truncate=st.none() | st.integers(4, 300),
)
def test_each_vector_has_the_span_of_its_token(tokenizer, words, times, truncate):
    text = "  ".join(words * times)
    windows = tokenizer.stored_windows(text, truncate)
    ids = [token for window in windows for token in window.ids[window.kept]]
    for token, span in zip(ids, tokenizer.document_spans(text, truncate), strict=True):
        expected = [tokenizer.query(text[slice(*span)]).ids[2]] if span else [CLS, DOCUMENT, SEP]
        assert token in expected


def test_each_query_vector_has_its_token(tokenizer):
    expected = ["[CLS]", "[unused0]", "river", "x", "##y", "[SEP]", "[MASK]"]
    assert tokenizer.query_tokens("River xy", 7) == expected
    assert len(tokenizer.query_tokens("River xy")) == 32


@pytest.mark.parametrize("text", ["", " \n", "\u200b", "?!...", "🍕", "สวัสดี", "“สวัสดี”, 🍕!"])
def test_unknown_tokens_and_punctuation_are_not_readable(tokenizer, text):
    assert not tokenizer.is_readable(text)
    assert tokenizer.is_readable(f"{text} 7")
    assert tokenizer.is_readable(f"river {text}")


def test_an_unknown_token_counts_by_the_text_that_it_stands_for(tokenizer):
    assert tokenizer.split_all(["the river, 🌊"])[1] == (1, 4)
    assert tokenizer.split_all(["the river", f"{'ก' * 40}."])[1] == (10, 13)
    assert tokenizer.split_all(["the river 🌊"], truncate=5)[1] == (0, 2)
