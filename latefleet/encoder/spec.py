"""What an index records of its encoder, so that queries are encoded as its documents were."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from latefleet.api.errors import InvalidArgument

DEFAULT_MODEL = "colbert-ir/colbertv2.0"


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    """One exact checkpoint and its tokenisation conventions. The defaults are ColBERTv2's."""

    name: str  # a hub name or an absolute folder
    revision: str | None  # the hub commit; None for a folder
    fingerprint: str  # of the weights, configuration and tokenizer, wherever they are kept
    dim: int
    max_tokens: int  # positions in one pass of the model, special tokens included
    query_marker: str = "[unused0]"  # one token after [CLS], or "" for none
    document_marker: str = "[unused1]"
    query_length: int = 32  # shorter queries are padded to it with mask tokens
    attend_to_masks: bool = False
    drop_punctuation: bool = True

    _: KW_ONLY
    format: str = "colbert-ai"
    remote_code: bool = False  # the architecture is code that comes with the model
    expand_queries: bool = True  # otherwise a query is never padded
    document_length: int | None = None  # of a window, if less than `max_tokens`
    skip_tokens: tuple[str, ...] = ()  # yield no vector in a document
    strip_text: bool = False
    lowercase: bool = False
    query_prompt: str = ""  # text of any length that comes before a query's
    document_prompt: str = ""
    expansion_token: str = ""  # pads queries, if the mask token does not
    query_skip_tokens: tuple[str, ...] = ()
    language: str | None = None  # whose adapters run, in a model that has some for each language
    code_revision: str | None = None  # the commit of the model's code, if another repository has it

    def to_json(self) -> dict[str, Any]:
        """Omits keyword-only fields at their defaults, so older versions can read the spec."""
        stored = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if not field.kw_only or value != field.default:
                stored[field.name] = list(value) if isinstance(value, tuple) else value
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "EncoderSpec":
        unknown = sorted(stored.keys() - {field.name for field in fields(cls)})
        if unknown:
            raise InvalidArgument(
                f"the index's encoder uses conventions that this version does not know "
                f"({', '.join(unknown)}); upgrade latefleet"
            )
        tuples = {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
        return cls(**{**stored, **tuples})
