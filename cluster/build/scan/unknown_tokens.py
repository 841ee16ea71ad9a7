"""Stops a build whose model cannot read the corpus."""

from latefleet.api.errors import InvalidArgument

MOST_UNKNOWN = 0.2


def unknown_share(unknown: float, tokens: float) -> float:
    return round(unknown / tokens, 4) if tokens else 0.0


def check_unknown(share: float | None, is_allowed: bool) -> None:
    if share is not None and share > MOST_UNKNOWN and not is_allowed:
        raise InvalidArgument(
            f"the model does not know {share:.1%} of the corpus's tokens, and no search could find "
            "them; pass --model with one for the corpus's language, or --allow-unknown-tokens "
            "to go on"
        )


def check_some_vectors(vectors: int) -> None:
    if not vectors:
        raise InvalidArgument(
            "no document has any text that the model can read; check --text-column, or pass "
            "--model with one for the corpus's language"
        )
