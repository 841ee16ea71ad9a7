"""Splits text into a checkpoint's tokens, and says which characters each came from."""

import string
import unicodedata
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import tokenizers

from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.files import ModelFiles
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.weights import damaged
from latefleet.encoder.words import Tokens, WordCache, splits_at_spaces

Span = tuple[int, int]
_FIRST_ACCENT = "\u0300"


class Prompt(NamedTuple):
    ids: list[int]
    space: str  # its last whitespace, which some tokenizers join to the text's first word


class Vocabulary:
    def __init__(self, spec: EncoderSpec, files: ModelFiles) -> None:
        self._spec = spec
        path = files.file(hub.TOKENIZER)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, error) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.query_prompt = self._read_prompt(spec.query_prompt)
        self.document_prompt = self._read_prompt(spec.document_prompt)
        # "[SEP]" or a marker in a user's text must be split as ordinary text.
        added = self._tokenizer.get_added_tokens_decoder()
        self._added = {number: token.content for number, token in added.items()}
        prompted = map(self.token, self.query_prompt.ids + self.document_prompt.ids)
        markers = {spec.query_marker, spec.document_marker, *prompted} & {*self._added.values()}
        self._tokenizer.add_special_tokens(sorted(markers))
        self._tokenizer.encode_special_tokens = True
        self._named = files.read_json(hub.SPECIAL_TOKENS)
        self.size = self._tokenizer.get_vocab_size()
        self.unknown = self.find(self.special("unk"))
        self._is_word: dict[int, bool] = {}
        self._words = WordCache(self._tokenizer) if splits_at_spaces(self._tokenizer) else None

    def query(self, text: str) -> list[int]:
        prepared = self._prepared(text, self.query_prompt, "the query")
        return self._tokenizer.encode(prepared, add_special_tokens=False).ids

    def document(self, text: str) -> Tokens:
        prepared = self._prepared(text, self.document_prompt, "a document")
        return Tokens.of(self._tokenizer.encode(prepared, add_special_tokens=False))

    def documents(self, texts: Iterable[str]) -> list[Tokens]:
        """Each one's `document`, but faster."""
        prepared = [self._prepared(text, self.document_prompt, "a document") for text in texts]
        if self._words:
            return self._words.encode(prepared)
        encodings = self._tokenizer.encode_batch(prepared, add_special_tokens=False)
        return list(map(Tokens.of, encodings))

    def spans(self, text: str, tokens: Tokens) -> np.ndarray:
        """int64 [tokens, 2]: the characters of a document behind each of its tokens."""
        first = len(text) - len(text.lstrip()) if self._spec.strip_text else 0
        origins = np.arange(first, len(text) + 1)
        if self._spec.lowercase and len(text.lower()) > len(text):  # one character became two
            origins = origins.repeat([*(len(each.lower()) for each in text[first:]), 1])
        starts, ends = tokens.offsets().T - len(self.document_prompt.space)
        starts = origins[np.minimum(starts, ends - 1).clip(0)]
        ends = np.where(ends > 0, origins[(ends - 1).clip(0)] + 1, first)

        # Some tokenizers strip a word's last accent, and others take in the space before it.
        characters = np.frombuffer(f"{text}.".encode("utf-32-le"), "<U1")
        following = np.append(starts[1:], len(text))[: len(starts)]
        for at in np.flatnonzero((ends < following) & (characters[ends] >= _FIRST_ACCENT)):
            while ends[at] < following[at] and unicodedata.category(text[ends[at]]) == "Mn":
                ends[at] += 1
        if len(spaced := np.flatnonzero(np.strings.isspace(characters[starts]))):
            visible = np.flatnonzero(~np.strings.isspace(characters))
            moved = visible[visible.searchsorted(starts[spaced])]
            starts[spaced] = np.where(moved < ends[spaced], moved, starts[spaced])
        return np.column_stack((starts, ends))

    def token(self, token_id: int) -> str:
        # The library would give an added token in its normalised form.
        return self._added.get(token_id) or str(self._tokenizer.id_to_token(token_id))

    def is_word(self, token_id: int) -> bool:
        """Whether a token stands for text that the model knows, other than punctuation."""
        if token_id not in self._is_word:
            is_word = any(map(_is_word_character, self._tokenizer.decode([token_id])))
            self._is_word[token_id] = is_word and token_id != self.unknown
        return self._is_word[token_id]

    def find(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def special(self, role: str) -> str:
        """The token whose role is cls, sep, mask or unk."""
        token = self._named.get(f"{role}_token") or f"[{role.upper()}]"
        return token if isinstance(token, str) else token["content"]

    def frame(self) -> list[str]:
        """The tokens that the tokenizer itself puts around a text."""
        return self._tokenizer.encode("").tokens

    def _prepared(self, text: str, prompt: Prompt, subject: str) -> str:
        if not isinstance(text, str):
            raise InvalidArgument(f"{subject} must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(
                f"{subject} is not valid Unicode: character {error.start + 1} is the lone "
                f"surrogate U+{ord(text[error.start]):04X}; remove it, or decode the text as UTF-8"
            ) from None
        text = text.strip() if self._spec.strip_text else text
        text = text.lower() if self._spec.lowercase else text
        return prompt.space + text

    def _read_prompt(self, prompt: str) -> Prompt:
        """Splits a prompt apart from the text, so that it can start each window of a document."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        for words in (prompt.rstrip(), prompt):
            ids, space = encode(words).ids, prompt[len(words) :]
            if encode(f"{prompt}a").ids == ids + encode(f"{space}a").ids:
                return Prompt(ids, space)
        raise InvalidArgument(
            f"the prompt {prompt!r} of model {self._spec.name!r} runs into a text's first word; "
            "its vectors would be wrong, so use another model"
        )


def _is_word_character(character: str) -> bool:
    """Neither punctuation, nor a space, nor a control character."""
    return character not in string.punctuation and unicodedata.category(character)[0] not in "PZC"
