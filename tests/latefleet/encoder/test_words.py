from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from latefleet.encoder import words
from tests.support.tiny_model import SPECIAL, write_tiny_model

AWKWARD = [*" \n\t\r\x00\x1c\x85\xa0\u0301\u0345\u200b\u3000\ufffd.İΣßéﬁ中한", "[SEP]", "a" * 101]
TEXTS = st.lists(st.sampled_from([*AWKWARD, " ", "River", "the"]) | st.characters(codec="utf-8"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*SPECIAL, "[Q] "])
    tokenizer.encode_special_tokens = True
    return tokenizer


@given(st.lists(st.lists(TEXTS.map("".join), max_size=4), max_size=4), st.sampled_from([0, 10**6]))
def test_remembered_words_give_the_librarys_tokens_and_offsets(bert, batches, room):
    assert words.splits_at_spaces(bert)
    cache = words.WordCache(bert)
    with patch.object(words, "MOST_REMEMBERED", room):
        found = [tokens for texts in batches for tokens in cache.encode(texts)]
    for text, tokens in zip((text for texts in batches for text in texts), found, strict=True):
        expected = bert.encode(text, add_special_tokens=False)
        assert tokens.ids.tolist() == expected.ids
        assert list(map(tuple, tokens.offsets().tolist())) == expected.offsets


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["the river"]),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Replace(" of ", "of")),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel()),
    ],
)
def test_a_tokenizer_that_looks_across_spaces_is_not_cached(bert, change):
    change(other := Tokenizer.from_str(bert.to_str()))
    assert not words.splits_at_spaces(other)
