"""All that a search or a rerank is given besides its query, checked."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, TypedDict

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter, check_filter
from latefleet.api.requests import (
    MAX_IDS_WITH_VECTORS,
    check_ids,
    check_query_maxlen,
    check_strings,
)
from latefleet.api.settings import (
    MAX_ANSWER_BYTES,
    MAX_K,
    SearchSettings,
    check_count,
)

MAX_EXPLAINED = MAX_IDS_WITH_VECTORS  # hits in one call
MAX_RERANK_TEXTS, MAX_RERANK_CHARACTERS = 10_000, 2**24
MAX_FIELDS = 1_000
_FLAGS = (False, True)
_DEPTHS = ("ncells", "centroid_threshold", "ndocs", "max_vectors", "effort")


class ResultOptions(TypedDict, total=False):
    """The keywords of `rerank`."""

    filter: Mapping[str, Any] | None
    query_maxlen: int | None
    fields: Iterable[str] | None
    normalize: bool
    min_generation: int
    explain: bool


class SearchOptions(ResultOptions, total=False):
    """The keywords of every search method; see SearchSettings."""

    ncells: int | None
    centroid_threshold: float | None
    ndocs: int | None
    max_vectors: int | None
    effort: float | None
    exhaustive: bool
    allow_partial: bool
    ids: Iterable[str] | None
    use_defaults: bool


_RERANK_OPTIONS, _SEARCH_OPTIONS = ResultOptions.__optional_keys__, SearchOptions.__optional_keys__


class Scope(NamedTuple):
    """The documents that a search may find. None allows all."""

    filter: Filter | None = None
    ids: tuple[str, ...] | None = None


EVERYTHING = Scope()


class SearchSpec(NamedTuple):
    """All of a checked search but its queries."""

    settings: SearchSettings
    scope: Scope = EVERYTHING
    query_maxlen: int | None = None
    fields: tuple[str, ...] | None = None
    normalize: bool = False
    min_generation: int = 0
    use_defaults: bool = True
    explain: bool = False


class FieldSelection(NamedTuple):
    """What shards are to read of each document."""

    fields: tuple[str, ...] | None = None
    vectors: bool = False
    unbounded: bool = False  # the sizes are known to fit, so none is held back


ALL_FIELDS, NO_FIELDS = FieldSelection(), FieldSelection(())


class Candidates(NamedTuple):
    """What to rerank: one of the two."""

    ids: list[str] | None
    texts: list[str] | None


def search_spec(
    k: int,
    *,
    filter: Mapping[str, Any] | Filter | None = None,
    ids: Iterable[str] | None = None,
    query_maxlen: int | None = None,
    fields: Iterable[str] | None = None,
    normalize: bool = False,
    min_generation: int = 0,
    use_defaults: bool = True,
    explain: bool = False,
    **settings: Any,
) -> SearchSpec:
    if settings:
        _check_names(settings, _SEARCH_OPTIONS, "a search")
    check_query_maxlen(query_maxlen)
    scope = EVERYTHING
    if filter is not None or ids is not None:
        checked = filter if isinstance(filter, Filter) else check_filter(filter)
        scope = Scope(checked, None if ids is None else tuple(check_ids(ids)))
    if normalize not in _FLAGS or use_defaults not in _FLAGS or explain not in _FLAGS:
        raise InvalidArgument("normalize, use_defaults and explain must be True or False")
    if min_generation != 0:
        check_count("min_generation", min_generation, 2**63)
    chosen = None if fields is None else _check_fields(fields)
    flags = bool(normalize), int(min_generation), bool(use_defaults), bool(explain)
    return SearchSpec(SearchSettings(k, **settings), scope, query_maxlen, chosen, *flags)


def rerank_spec(k: int | None, **options: Any) -> SearchSpec:
    _check_names(options, _RERANK_OPTIONS, "rerank")
    return search_spec(MAX_K if k is None else k, **options)


def idle_options(spec: SearchSpec, is_text: bool) -> list[str]:
    """Warnings of options that the query, or another option, leaves nothing to do."""
    warnings = []
    if spec.query_maxlen is not None and not is_text:
        warnings.append("query_maxlen cuts only text, so it had no effect on these query vectors")
    if spec.settings.exhaustive:
        given = [name for name in _DEPTHS if getattr(spec.settings, name) is not None]
        warnings += (f"the search is exhaustive, so {name} had no effect" for name in given)
    return warnings


def check_answer(size: int) -> None:
    if size > MAX_ANSWER_BYTES:
        raise InvalidArgument(
            f"the answer would hold {-(-size // 2**20):,} MiB or more, and the limit is "
            f"{MAX_ANSWER_BYTES // 2**20} MiB; ask for fewer documents at once, or fewer fields"
        )


def check_reached(wanted: int, newest: int) -> None:
    if newest < wanted:
        raise InvalidArgument(
            f"min_generation is {wanted}, but the index's newest is {newest}. If a write returned "
            "that number, the index was since restored or replaced, and lacks the write"
        )


def check_candidates(ids: Iterable[str] | None, texts: Iterable[str] | None) -> Candidates:
    if (ids is None) == (texts is None):
        raise InvalidArgument("give either ids or texts to rerank")
    if texts is None:
        return Candidates(check_ids(ids), None)  # type: ignore[arg-type]
    checked = check_strings(texts, "texts", MAX_RERANK_TEXTS)
    if sum(map(len, checked)) > MAX_RERANK_CHARACTERS:
        raise InvalidArgument(f"the texts are over {MAX_RERANK_CHARACTERS:,} characters in all")
    return Candidates(None, checked)


def check_explained(hits: int) -> None:
    if hits > MAX_EXPLAINED:
        raise InvalidArgument(f"explain takes at most {MAX_EXPLAINED:,} hits a call, not {hits:,}")


def _check_names(options: Mapping[str, Any], known: frozenset[str], call: str) -> None:
    for name in options:
        if name not in known:
            hint = ", ".join(get_close_matches(name[:100], known, 1) or sorted(known))
            raise InvalidArgument(f"{name!r:.60} is not an option of {call}; try {hint}")


def _check_fields(fields: Iterable[str]) -> tuple[str, ...]:
    checked = check_strings(fields, "fields", MAX_FIELDS)
    for field in checked:
        if field not in ("id", "score", "text", "metadata") and not field.startswith("metadata."):
            raise InvalidArgument(f"a field is text, metadata or metadata.KEY, not {field!r:.60}")
    return tuple(field for field in checked if field not in ("id", "score"))
