"""Text to the token sequences that the model reads. Every ColBERT convention is applied here."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from numbers import Integral
from typing import NamedTuple

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import MAX_QUERY_CHARACTERS
from latefleet.codec.pooling import pooled_count
from latefleet.encoder import hub
from latefleet.encoder.checkpoint import locate
from latefleet.encoder.files import ModelFiles
from latefleet.encoder.passages import (
    NO_PASSAGES,
    SIZES,
    PassageSizes,
    cut_passages,
    pooled_passages,
    title_tokens,
)
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.vocabulary import Span, Vocabulary
from latefleet.encoder.words import Tokens

_FRAME_TOKENS = 3  # [CLS], the marker if the model has one, and [SEP]
_TOKEN_CHARACTERS = 4  # in an average English token


@dataclass(frozen=True, slots=True)
class Window:
    """One input sequence for the model: a query, or all or part of a document."""

    ids: np.ndarray  # int32 [tokens]
    attended: int  # only the first `attended` tokens can be attended to
    kept: np.ndarray  # bool [tokens]: which positions yield a vector


class SplitDocument(NamedTuple):
    """If the table of passages has rows, each window is one passage."""

    windows: list[Window]
    passages: np.ndarray

    def count(self, pool: int = 1) -> int:  # type: ignore[override]
        """How many vectors the document has after pooling."""
        if len(self.passages):
            return int(self.pooled_passages(pool)[:, 0].sum())
        kept = sum(np.count_nonzero(window.kept) for window in self.windows)
        return pooled_count(int(kept), pool)

    def pooled_passages(self, pool: int) -> np.ndarray:
        return pooled_passages(self.passages, pool) if len(self.passages) else NO_PASSAGES


class Tokenizer:
    """Thread-safe, and imports no torch."""

    def __init__(
        self, spec: EncoderSpec, checkpoint: ModelFiles | None = None, sizes: PassageSizes = SIZES
    ) -> None:
        self._spec, self._sizes = spec, sizes
        checkpoint = checkpoint or locate(spec)
        self._vocabulary = vocabulary = Vocabulary(spec, checkpoint)
        self._embeddings = checkpoint.config.get("vocab_size", vocabulary.size)
        cls, sep = vocabulary.special("cls"), vocabulary.special("sep")
        if spec.format != "colbert-ai" and vocabulary.frame() != [cls, sep]:
            raise checkpoint.unsupported("post_processor", vocabulary.frame(), hub.TOKENIZER)
        self.query_marker = self._marker(spec.query_marker)
        self.document_marker = self._marker(spec.document_marker)
        self._query_head = self._ids_of(cls, self.query_marker) + vocabulary.query_prompt.ids
        self._document_head = (
            self._ids_of(cls, self.document_marker) + vocabulary.document_prompt.ids
        )
        self._tail = self._ids_of(sep)
        expansion = spec.expansion_token or vocabulary.special("mask")
        self._padding = self._ids_of(expansion) if spec.expand_queries else []
        self.window_tokens = min(spec.document_length or spec.max_tokens, spec.max_tokens)
        self._check_length("the model's document length", self.window_tokens, spec.max_tokens)
        if spec.expand_queries:
            self._check_length("the model's query length", spec.query_length, spec.max_tokens)

        self._kept_in_query = self._all_but(spec.query_skip_tokens)
        self._yields_vector = self._all_but(spec.skip_tokens)
        if spec.drop_punctuation:
            for symbol in string.punctuation:
                self._yields_vector[vocabulary.document(symbol).ids[:1]] = False

    def query(self, text: str, query_maxlen: int | None = None) -> Window:
        """Keeps every token, or with `query_maxlen` cuts to that many and pads to as many."""
        limit = self._spec.max_tokens
        self._check_length("query_maxlen", query_maxlen, limit)
        if isinstance(text, str) and len(text) > MAX_QUERY_CHARACTERS:
            raise InvalidArgument(
                f"the query has {len(text):,} characters and the limit is "
                f"{MAX_QUERY_CHARACTERS:,}; shorten it"
            )
        body = self._vocabulary.query(text)
        if not body or not text.strip():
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
        return Window(np.array(padded, np.int32), attended, self._kept_in_query[padded])

    def split(
        self,
        text: str,
        truncate: int | None = None,
        *,
        keep_unreadable: bool = False,
        passages: np.ndarray | None = None,
    ) -> SplitDocument:
        """A document as an index stores it. Long text becomes passages, unless it is truncated.

        `passages` gives rows of a stored table to follow, or with no rows keeps the text whole.
        """
        tokens = self._vocabulary.document(text)
        return self._split(text, tokens, truncate, keep_unreadable, passages)

    def split_all(
        self, texts: Sequence[str], truncate: int | None = None
    ) -> tuple[list[SplitDocument], tuple[int, int]]:
        """Each text's `split`, then how many of their tokens are unknown, and how many in all."""
        documents, unknown, total = [], 0, 0
        for text, tokens in zip(texts, self._vocabulary.documents(texts), strict=True):
            documents.append(self._split(text, tokens, truncate, False, None))
            counts = self._count_unknown(text, tokens, truncate)
            unknown, total = unknown + counts[0], total + counts[1]
        return documents, (unknown, total)

    def document(self, text: str, truncate: int | None = None) -> list[Window]:
        """The windows of the text as one passage, with vectors for its unknown tokens too."""
        return self.stored_windows(text, truncate, keep_unreadable=True)

    def stored_windows(
        self, text: str, truncate: int | None = None, *, keep_unreadable: bool = False
    ) -> list[Window]:
        """The windows of the text as one passage."""
        return self.split(
            text, truncate, keep_unreadable=keep_unreadable, passages=NO_PASSAGES
        ).windows

    def is_readable(self, text: str, query_maxlen: int | None = None) -> bool:
        """Whether the text, cut to `query_maxlen`, has a known token that is not punctuation."""
        self._check_length("query_maxlen", query_maxlen, self._spec.max_tokens)
        kept = query_maxlen and query_maxlen - len(self._query_head) - 1
        return any(map(self._vocabulary.is_word, self._vocabulary.query(text)[:kept]))

    def query_tokens(self, text: str, truncate: int | None = None) -> list[str]:
        """The token behind each vector of a query. `truncate` is its `query_maxlen`."""
        window = self.query(text, truncate)
        return [self._vocabulary.token(token) for token in window.ids[window.kept]]

    def document_spans(
        self,
        text: str,
        truncate: int | None = None,
        *,
        keep_unreadable: bool = False,
        passages: np.ndarray = NO_PASSAGES,
    ) -> list[Span | None]:
        """The characters `text[start:end]` behind each vector. None for the special tokens."""
        tokens = self._vocabulary.document(text)
        every = [(start, end) for start, end in self._vocabulary.spans(text, tokens).tolist()]
        head = [None] * len(self._document_head)
        spans: list[Span | None] = []
        for part in self._divide(text, tokens, truncate, keep_unreadable, passages)[0]:
            kept = self._window(tokens.ids[part], keep_unreadable).kept
            spans += compress([*head, *(every[token] for token in part), None], kept)
        return spans

    def skipped_tokens(self) -> list[str]:
        """The tokens that yield no vector in a document."""
        return list(map(self._vocabulary.token, np.flatnonzero(~self._yields_vector).tolist()))

    def _split(
        self,
        text: str,
        tokens: Tokens,
        truncate: int | None,
        keep_unreadable: bool,
        passages: np.ndarray | None,
    ) -> SplitDocument:
        parts, spans = self._divide(text, tokens, truncate, keep_unreadable, passages)
        windows = [self._window(tokens.ids[part], keep_unreadable) for part in parts]
        if not len(spans):
            return SplitDocument(windows, NO_PASSAGES)
        counts = [np.count_nonzero(window.kept) for window in windows]
        return SplitDocument(windows, np.column_stack((counts, spans)).astype(np.int32))

    def _count_unknown(self, text: str, tokens: Tokens, truncate: int | None) -> tuple[int, int]:
        """An unknown token can be a whole sentence of Thai, so it counts by its characters."""
        ids = tokens.ids[: truncate and truncate - len(self._document_head) - 1]
        if not np.count_nonzero(is_unknown := ids == self._vocabulary.unknown):
            return 0, len(ids)
        spans = self._vocabulary.spans(text, tokens)[: len(ids)]
        characters = np.diff(spans[is_unknown])
        unknown = int((characters // _TOKEN_CHARACTERS).clip(1).sum())
        return unknown, unknown + len(ids) - len(characters)

    def _divide(
        self,
        text: str,
        tokens: Tokens,
        truncate: int | None,
        keep_unreadable: bool,
        passages: np.ndarray | None,
    ) -> tuple[list[np.ndarray], list[Span]]:
        """Which tokens each window holds, and the windows' spans if each is a passage.

        Special tokens with no word between them match most queries. So a document or a passage
        that is unreadable has no window, unless `keep_unreadable`.
        """
        self._check_length("truncate", truncate, 2**31 - 1)
        ids, frame = tokens.ids, len(self._document_head) + 1

        def is_kept(first: int, stop: int) -> bool:
            return keep_unreadable or any(map(self._vocabulary.is_word, ids[first:stop]))

        fits = len(ids) + frame <= min(self._sizes.whole, self.window_tokens)
        if (fits or truncate) if passages is None else not len(passages):
            count = min(len(ids), truncate - frame) if truncate else len(ids)
            # A `truncate` that the model can read takes the place of the model's own length.
            is_window = truncate and truncate <= self._spec.max_tokens
            windows = 1 if is_window else max(1, -(-count // (self.window_tokens - frame)))
            parts = np.array_split(np.arange(count), windows) if windows > 1 else [np.arange(count)]
            return parts if is_kept(0, count) else [], []

        starts, ends = np.maximum.accumulate(self._vocabulary.spans(text, tokens)).T.copy()
        room = min(self._sizes.passage, self.window_tokens) - frame
        title = title_tokens(text, starts, room)
        if passages is None:
            cuts = cut_passages(text, starts, title, room, self._sizes.overlap)
            ranges = [cut for cut in cuts if is_kept(*cut)]
        else:
            firsts = np.searchsorted(starts, passages[:, 1])
            ranges = list(zip(firsts, np.searchsorted(ends, passages[:, 2], "right"), strict=True))
        every = np.arange(len(ids))
        parts = [
            np.concatenate((every[:title][:first], every[first:stop])) for first, stop in ranges
        ]
        return parts, [(starts[first], ends[stop - 1]) for first, stop in ranges]

    def _window(self, body: np.ndarray, keep_unreadable: bool) -> Window:
        ids = np.concatenate((self._document_head, body, self._tail), dtype=np.int32)
        kept = self._yields_vector[ids]
        if not keep_unreadable:  # the unknown token matches any other text that is unreadable
            kept[len(self._document_head) : -1] &= body != self._vocabulary.unknown
        return Window(ids, len(ids), kept)

    def _marker(self, token: str) -> str:
        """colbert-ai trains with the unknown token if the vocabulary lacks a marker."""
        lacks = token and self._spec.format == "colbert-ai" and self._vocabulary.find(token) is None
        return self._vocabulary.special("unk") if lacks else token

    def _all_but(self, skipped: Sequence[str]) -> np.ndarray:
        """bool [vocabulary]: which tokens yield a vector."""
        # PyLate reads a word that the vocabulary lacks as the unknown token, and skips that.
        lacking = self._vocabulary.unknown if self._spec.format == "pylate" else None
        ids = (lacking if found is None else found for found in map(self._vocabulary.find, skipped))
        kept = np.ones(self._vocabulary.size, bool)
        kept[[each for each in ids if each is not None]] = False
        return kept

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

    def _check_length(self, name: str, value: int | None, limit: int) -> None:
        least = max(_FRAME_TOKENS, len(self._query_head) + 1, len(self._document_head) + 1) + 1
        if value is not None and not (isinstance(value, Integral) and least <= value <= limit):
            raise InvalidArgument(
                f"{name} must be a whole number from {least} to {limit:,} "
                f"(it counts the special tokens), not {value!r}"
            )
