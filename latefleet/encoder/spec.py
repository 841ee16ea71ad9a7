"""What an index records of its encoder, so that queries are encoded as its documents were."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from latefleet.errors import InvalidArgument

DEFAULT_MODEL = "colbert-ir/colbertv2.0"


@dataclass(frozen=True, slots=True)
class EncoderSpec:
    """One exact checkpoint and its conventions. The defaults are ColBERTv2's."""

    name: str  # a hub name or an absolute folder
    revision: str | None  # the hub commit; None for a folder
    fingerprint: str  # of the weights, configuration and tokenizer, wherever they are kept
    dim: int
    max_tokens: int  # positions in one pass of the model, special tokens included
    query_marker: str = "[unused0]"
    document_marker: str = "[unused1]"
    query_length: int = 32  # shorter queries are padded to it with mask tokens
    attend_to_masks: bool = False
    drop_punctuation: bool = True

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "EncoderSpec":
        unknown = sorted(stored.keys() - {field.name for field in fields(cls)})
        if unknown:
            raise InvalidArgument(
                f"the index's encoder uses conventions that this version does not know "
                f"({', '.join(unknown)}); upgrade latefleet"
            )
        return cls(**stored)
