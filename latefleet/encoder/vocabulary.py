"""Splits text into a checkpoint's tokens, and says which characters each came from."""

import string
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import tokenizers

from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.files import ModelFiles
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.weights import damaged

Span = tuple[int, int]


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
        # "[SEP]" or a marker in a user's text must be split as ordinary text.
        added = self._tokenizer.get_added_tokens_decoder()
        self._added = {number: token.content for number, token in added.items()}
        markers = {spec.query_marker, spec.document_marker}.intersection(self._added.values())
        self._tokenizer.add_special_tokens(sorted(markers))
        self._tokenizer.encode_special_tokens = True
        self._named = files.read_json(hub.SPECIAL_TOKENS)
        self.size = self._tokenizer.get_vocab_size()
        self.unknown = self.find(self.special("unk"))

    def ids(self, text: str, subject: str = "the text") -> list[int]:
        return self.split(text, subject).ids

    def split(self, text: str, subject: str = "the text") -> tokenizers.Encoding:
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
        return self._tokenizer.encode(text, add_special_tokens=False)

    def spans(self, text: str, tokens: tokenizers.Encoding) -> Iterator[Span]:
        """The characters of `text` behind each of the tokens that it was split into."""
        first = len(text) - len(text.lstrip()) if self._spec.strip_text else 0
        origins: range | list[int] = range(first, len(text))
        if self._spec.lowercase:  # which can make two characters of one
            origins = [origin for origin in origins for _ in text[origin].lower()]
        spans = [
            (origins[min(start, end - 1)], origins[end - 1] + 1) if end else (first, first)
            for start, end in tokens.offsets
        ]
        for (start, end), (following, _) in pairwise([*spans, (len(text), len(text))]):
            # Some tokenizers strip a word's last accent, and others take in the space before it.
            while end < following and unicodedata.category(text[end]) == "Mn":
                end += 1
            yield end - len(text[start:end].lstrip() or text[start:end]), end

    def token(self, token_id: int) -> str:
        # The library would give an added token in its normalised form.
        return self._added.get(token_id) or str(self._tokenizer.id_to_token(token_id))

    def is_word(self, token_id: int) -> bool:
        """Whether a token stands for text that the model knows, other than punctuation."""
        return token_id != self.unknown and any(
            map(_is_word_character, self._tokenizer.decode([token_id]))
        )

    def find(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def special(self, role: str) -> str:
        """The token whose role is cls, sep, mask or unk."""
        token = self._named.get(f"{role}_token") or f"[{role.upper()}]"
        return token if isinstance(token, str) else token["content"]

    def frame(self) -> list[str]:
        """The tokens that the tokenizer itself puts around a text."""
        return self._tokenizer.encode("").tokens


def _is_word_character(character: str) -> bool:
    """Neither punctuation, nor a space, nor a control character."""
    return character not in string.punctuation and unicodedata.category(character)[0] not in "PZC"
