"""Text to the token sequences that the model reads. Every ColBERT convention is applied here."""

import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice, pairwise
from numbers import Integral

import numpy as np
import tokenizers

from latefleet.encoder import hub
from latefleet.encoder.checkpoint import Checkpoint, damaged, locate
from latefleet.encoder.spec import EncoderSpec
from latefleet.errors import InvalidArgument
from latefleet.settings import MAX_QUERY_CHARACTERS

FRAME_TOKENS = 3  # [CLS], the marker and [SEP]


@dataclass(frozen=True, slots=True)
class Window:
    """One pass of the model: a query, or all or part of a document."""

    ids: np.ndarray  # int32 [tokens]
    attended: int  # only the first `attended` tokens can be attended to
    kept: np.ndarray  # bool [tokens]: which positions yield a vector


class Tokenizer:
    """Thread-safe, and imports no torch."""

    def __init__(self, spec: EncoderSpec, checkpoint: Checkpoint | None = None) -> None:
        self._spec = spec
        checkpoint = checkpoint or locate(spec)
        path = checkpoint.file(hub.TOKENIZER)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, error) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text is text

        named = checkpoint.read_json(hub.SPECIAL_TOKENS)
        self._cls = self._token_id(named.get("cls_token", "[CLS]"))
        self._sep = self._token_id(named.get("sep_token", "[SEP]"))
        self._mask = self._token_id(named.get("mask_token", "[MASK]"))
        self._query_marker = self._token_id(spec.query_marker)
        self._document_marker = self._token_id(spec.document_marker)
        self._yields_vector = np.ones(self._tokenizer.get_vocab_size(), bool)
        if spec.drop_punctuation:
            for symbol in string.punctuation:
                self._yields_vector[self._text_ids(symbol)[:1]] = False

    def query(self, text: str, query_maxlen: int | None = None) -> Window:
        """Keeps every token, or with `query_maxlen` cuts and pads to exactly that many."""
        limit = self._spec.max_tokens
        _check_length("query_maxlen", query_maxlen, limit)
        if isinstance(text, str) and len(text) > MAX_QUERY_CHARACTERS:
            raise InvalidArgument(
                f"the query has {len(text):,} characters and the limit is "
                f"{MAX_QUERY_CHARACTERS:,}; shorten it"
            )
        body = self._text_ids(text, "the query")
        if not body or text.isspace():
            raise InvalidArgument("the query is empty; give some text to search for")
        if query_maxlen is not None:
            body = body[: query_maxlen - FRAME_TOKENS]
        ids = [self._cls, self._query_marker, *body, self._sep]
        if len(ids) > limit:
            raise InvalidArgument(
                f"the query has {len(ids):,} tokens and the model reads at most {limit:,}; "
                "shorten it, or set query_maxlen to cut it"
            )
        padded = ids + [self._mask] * ((query_maxlen or self._spec.query_length) - len(ids))
        attended = len(padded if self._spec.attend_to_masks else ids)
        return Window(np.array(padded, np.int32), attended, np.ones(len(padded), bool))

    def document(self, text: str, truncate: int | None = None) -> list[Window]:
        """The fewest windows that hold the text, equal in size so that none lacks context."""
        _check_length("truncate", truncate, 2**31 - 1)
        body = np.array(self._text_ids(text, "a document"), np.int32)
        if truncate is not None:
            body = body[: truncate - FRAME_TOKENS]
        count = max(1, -(-len(body) // (self._spec.max_tokens - FRAME_TOKENS)))
        windows = []
        for part in np.array_split(body, count):
            ids = np.concatenate(
                ([self._cls, self._document_marker], part, [self._sep]), dtype=np.int32
            )
            windows.append(Window(ids, len(ids), self._yields_vector[ids]))
        return windows

    def count_vectors(self, texts: Sequence[str], truncate: int | None = None) -> list[int]:
        """How many vectors encoding gives each document."""
        return [
            sum(int(window.kept.sum()) for window in self.document(text, truncate))
            for text in texts
        ]

    def query_tokens(self, text: str, truncate: int | None = None) -> list[str]:
        """The token behind each vector of a query. `truncate` is its `query_maxlen`."""
        window = self.query(text, truncate)
        return [str(self._tokenizer.id_to_token(token)) for token in window.ids[window.kept]]

    def document_spans(
        self, text: str, truncate: int | None = None
    ) -> list[tuple[int, int] | None]:
        """The characters `text[start:end]` behind each vector. None for the special tokens."""
        windows = self.document(text, truncate)
        offsets = _with_accents(text, self._split(text).offsets)
        spans: list[tuple[int, int] | None] = []
        for window in windows:
            body = islice(offsets, len(window.ids) - FRAME_TOKENS)
            spans += compress([None, None, *body, None], window.kept)
        return spans

    def _text_ids(self, text: str, subject: str = "the text") -> list[int]:
        return self._split(text, subject).ids

    def _split(self, text: str, subject: str = "the text") -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise InvalidArgument(f"{subject} must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(
                f"{subject} is not valid Unicode: character {error.start + 1} is the lone "
                f"surrogate U+{ord(text[error.start]):04X}; remove it, or decode the text as UTF-8"
            ) from None
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _token_id(self, token: str | dict[str, str]) -> int:
        content = token if isinstance(token, str) else token["content"]
        found = self._tokenizer.token_to_id(content)
        if found is None:
            raise InvalidArgument(
                f"the vocabulary of model {self._spec.name!r} lacks the token {content}; name "
                f"its markers as query_token_id and doc_token_id in {hub.CONVENTIONS}"
            )
        return found


def _with_accents(text: str, offsets: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Gives a token the combining marks after it, which a normaliser may have stripped."""
    for (start, end), (following, _) in pairwise([*offsets, (len(text), len(text))]):
        while end < following and unicodedata.category(text[end]) == "Mn":
            end += 1
        yield start, end


def _check_length(name: str, value: int | None, limit: int) -> None:
    if value is not None and not (isinstance(value, Integral) and FRAME_TOKENS < value <= limit):
        raise InvalidArgument(
            f"{name} must be a whole number from {FRAME_TOKENS + 1} to {limit:,} "
            f"(it counts {FRAME_TOKENS} special tokens), not {value!r}"
        )
