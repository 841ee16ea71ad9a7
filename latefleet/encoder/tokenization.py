"""Text to the token sequences that the model reads. Every ColBERT convention is applied here."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from numbers import Integral

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import MAX_QUERY_CHARACTERS
from latefleet.encoder import hub
from latefleet.encoder.checkpoint import locate
from latefleet.encoder.files import ModelFiles
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.vocabulary import Span, Vocabulary

FRAME_TOKENS = 3  # [CLS], the marker if the model has one, and [SEP]
_TOKEN_CHARACTERS = 4  # in an average English token


@dataclass(frozen=True, slots=True)
class Window:
    """One input sequence for the model: a query, or all or part of a document."""

    ids: np.ndarray  # int32 [tokens]
    attended: int  # only the first `attended` tokens can be attended to
    kept: np.ndarray  # bool [tokens]: which positions yield a vector


class Tokenizer:
    """Thread-safe, and imports no torch."""

    def __init__(self, spec: EncoderSpec, checkpoint: ModelFiles | None = None) -> None:
        self._spec = spec
        checkpoint = checkpoint or locate(spec)
        self._vocabulary = vocabulary = Vocabulary(spec, checkpoint)
        self._embeddings = checkpoint.config.get("vocab_size", vocabulary.size)
        cls, sep = vocabulary.special("cls"), vocabulary.special("sep")
        if spec.format == "pylate" and vocabulary.frame() != [cls, sep]:
            raise checkpoint.unsupported("post_processor", vocabulary.frame(), hub.TOKENIZER)
        self._query_head = self._ids_of(cls, spec.query_marker)
        self._document_head = self._ids_of(cls, spec.document_marker)
        self._tail = self._ids_of(sep)
        self._padding = self._ids_of(vocabulary.special("mask")) if spec.expand_queries else []
        self.window_tokens = min(spec.document_length or spec.max_tokens, spec.max_tokens)
        _check_length("the model's document length", self.window_tokens, spec.max_tokens)
        if spec.expand_queries:
            _check_length("the model's query length", spec.query_length, spec.max_tokens)

        self._yields_vector = np.ones(vocabulary.size, bool)
        if spec.drop_punctuation:
            for symbol in string.punctuation:
                self._yields_vector[vocabulary.ids(symbol)[:1]] = False
        for token in spec.skip_tokens:
            # PyLate reads a word that the vocabulary lacks as the unknown token, and skips that.
            known = token if vocabulary.find(token) is not None else vocabulary.special("unk")
            if (found := vocabulary.find(known)) is not None:
                self._yields_vector[found] = False

    def query(self, text: str, query_maxlen: int | None = None) -> Window:
        """Keeps every token, or with `query_maxlen` cuts to that many and pads to as many."""
        limit = self._spec.max_tokens
        _check_length("query_maxlen", query_maxlen, limit)
        if isinstance(text, str) and len(text) > MAX_QUERY_CHARACTERS:
            raise InvalidArgument(
                f"the query has {len(text):,} characters and the limit is "
                f"{MAX_QUERY_CHARACTERS:,}; shorten it"
            )
        body = self._vocabulary.ids(text, "the query")
        if not body or text.isspace():
            raise InvalidArgument("the query is empty; give some text to search for")
        if query_maxlen is not None:
            body = body[: query_maxlen - len(self._query_head) - 1]
        ids = self._query_head + body + self._tail
        if len(ids) > limit:
            raise InvalidArgument(
                f"the query has {len(ids):,} tokens and the model reads at most {limit:,}; "
                "shorten it, or set query_maxlen to cut it"
            )
        padded = ids + self._padding * ((query_maxlen or self._spec.query_length) - len(ids))
        attended = len(padded if self._spec.attend_to_masks else ids)
        return Window(np.array(padded, np.int32), attended, np.ones(len(padded), bool))

    def document(self, text: str, truncate: int | None = None) -> list[Window]:
        """The fewest windows that hold the text, equal in size so that none lacks context."""
        _check_length("truncate", truncate, 2**31 - 1)
        body = np.array(self._vocabulary.ids(text, "a document"), np.int32)
        frame = len(self._document_head) + 1
        window = self.window_tokens
        if truncate is not None:
            body = body[: truncate - frame]
            if truncate <= self._spec.max_tokens:  # it takes the place of the model's own length
                window = truncate
        windows = []
        for part in np.array_split(body, max(1, -(-len(body) // (window - frame)))):
            ids = np.concatenate((self._document_head, part, self._tail), dtype=np.int32)
            windows.append(Window(ids, len(ids), self._yields_vector[ids]))
        return windows

    def stored_windows(
        self, text: str, truncate: int | None = None, *, keep_unreadable: bool = False
    ) -> list[Window]:
        """Like `document`, but unknown tokens yield no vector, unless `keep_unreadable`.

        The unknown token matches any other text that the model cannot read, and special tokens
        with no word between them match most queries. So an unreadable document has no windows.
        """
        windows, start = self.document(text, truncate), len(self._document_head)
        if keep_unreadable:
            return windows
        body = (token for window in windows for token in set(window.ids[start:-1].tolist()))
        if not any(map(self._vocabulary.is_word, body)):
            return []
        unknown = self._vocabulary.unknown
        return [replace(each, kept=each.kept & (each.ids != unknown)) for each in windows]

    def is_readable(self, text: str, query_maxlen: int | None = None) -> bool:
        """Whether the text, cut to `query_maxlen`, has a known token that is not punctuation."""
        _check_length("query_maxlen", query_maxlen, self._spec.max_tokens)
        kept = query_maxlen and query_maxlen - len(self._query_head) - 1
        return any(map(self._vocabulary.is_word, self._vocabulary.ids(text)[:kept]))

    def count_vectors(self, texts: Sequence[str], truncate: int | None = None) -> list[int]:
        """How many vectors encoding gives each document."""
        return [
            sum(int(window.kept.sum()) for window in self.stored_windows(text, truncate))
            for text in texts
        ]

    def count_unknown(self, text: str, truncate: int | None = None) -> tuple[int, int]:
        """How many of a document's tokens the model does not know, and how many it has in all.

        One unknown token can stand for a whole sentence of Thai, so it counts by its characters.
        """
        ids = self._vocabulary.ids(text, "a document")
        ids = ids[: truncate and truncate - len(self._document_head) - 1]
        if self._vocabulary.unknown not in ids:
            return 0, len(ids)
        weights = [
            max(1, (end - start) // _TOKEN_CHARACTERS)
            for token, (start, end) in zip(ids, self._vocabulary.spans(text), strict=False)
            if token == self._vocabulary.unknown
        ]
        return sum(weights), sum(weights) + len(ids) - len(weights)

    def query_tokens(self, text: str, truncate: int | None = None) -> list[str]:
        """The token behind each vector of a query. `truncate` is its `query_maxlen`."""
        return [self._vocabulary.token(token) for token in self.query(text, truncate).ids]

    def document_spans(
        self, text: str, truncate: int | None = None, *, keep_unreadable: bool = False
    ) -> list[Span | None]:
        """The characters `text[start:end]` behind each vector. None for the special tokens."""
        remaining = self._vocabulary.spans(text)
        head = [None] * len(self._document_head)
        spans: list[Span | None] = []
        for window in self.stored_windows(text, truncate, keep_unreadable=keep_unreadable):
            body = islice(remaining, len(window.ids) - len(head) - 1)
            spans += compress([*head, *body, None], window.kept)
        return spans

    def skipped_tokens(self) -> list[str]:
        """The tokens that yield no vector in a document."""
        return list(map(self._vocabulary.token, np.flatnonzero(~self._yields_vector).tolist()))

    def _ids_of(self, *tokens: str) -> list[int]:
        ids = []
        for token in filter(None, tokens):
            found = self._vocabulary.find(token)
            if found is None or found >= self._embeddings:
                raise InvalidArgument(
                    f"the vocabulary of model {self._spec.name!r} lacks the token {token!r}; "
                    + self._remedy(token)
                )
            ids.append(found)
        return ids

    def _remedy(self, token: str) -> str:
        if token not in (self._spec.query_marker, self._spec.document_marker):
            return f"name its cls_token, sep_token and mask_token in {hub.SPECIAL_TOKENS}"
        if self._spec.format == "pylate":
            return "a prefix must be one token, saved with the tokenizer and the weights"
        return f"name its markers as query_token_id and doc_token_id in {hub.CONVENTIONS}"


def _check_length(name: str, value: int | None, limit: int) -> None:
    if value is not None and not (isinstance(value, Integral) and FRAME_TOKENS < value <= limit):
        raise InvalidArgument(
            f"{name} must be a whole number from {FRAME_TOKENS + 1} to {limit:,} "
            f"(it counts the special tokens), not {value!r}"
        )
