"""The checked form of everything that a search or a rerank is given besides its query."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from math import inf
from numbers import Integral
from typing import Annotated, Any, NamedTuple

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter
from latefleet.api.requests import (
    MAX_IDS_WITH_VECTORS,
    as_filter,
    check_ids,
    check_query_maxlen,
    check_strings,
)
from latefleet.api.settings import (
    MAX_ANSWER_BYTES,
    MAX_K,
    SETTING_DEFAULTS,
    SearchOption,
    SearchSettings,
    check_count,
    check_flag,
    check_number,
    declared_options,
)

MAX_EXPLAINED = MAX_IDS_WITH_VECTORS  # hits in one call
MAX_RERANK_TEXTS, MAX_RERANK_CHARACTERS = 10_000, 2**24
MAX_FIELDS = 1_000
MAX_GROUPS = 1_000  # offset and k together, in a search with group_by
_FIELDS = ("id", "score", "text", "passage", "metadata")
_DEPTHS = ("ncells", "centroid_threshold", "ndocs", "max_vectors", "effort")


def check_fields(name: str, fields: Iterable[str]) -> tuple[str, ...]:
    checked = check_strings(fields, name, MAX_FIELDS)
    for field in checked:
        if field not in _FIELDS and not field.startswith("metadata."):
            raise InvalidArgument(
                f"a field is text, passage, metadata or metadata.KEY, not {field!r:.60}"
            )
    return tuple(field for field in checked if field not in ("id", "score"))


def _check_offset(name: str, offset: int) -> int:
    if not isinstance(offset, Integral) or offset < 0:
        raise InvalidArgument(f"{name} must be a whole number, 0 or more, not {offset!r:.60}")
    return int(offset)


def _check_group_by(name: str, field: str) -> str:
    if not isinstance(field, str) or not field or field.removeprefix("$") in ("and", "or", "not"):
        raise InvalidArgument(f"{name} must name a metadata field, such as url, not {field!r:.60}")
    as_filter({field: {"exists": True}})
    return field


class Scope(NamedTuple):
    """The documents that a search may find. None allows all."""

    filter: Annotated[
        Filter | None,
        SearchOption(
            'On metadata, as {"year": {"gte": 2020}}.',
            lambda _, given: as_filter(given),
            rerank=True,
            commands=("search", "why", "rerank"),
            accepts="Mapping[str, Any] | None",
        ),
    ] = None
    ids: Annotated[
        tuple[str, ...] | None,
        SearchOption(
            "Find only these. Repeat it.",
            lambda _, ids: tuple(check_ids(ids)),
            commands=("search", "why"),
            accepts="Iterable[str] | None",
        ),
    ] = None


EVERYTHING = Scope()


class SearchSpec(NamedTuple):
    """A checked search without its queries. Shards are sent only `settings` and `scope`."""

    settings: SearchSettings
    scope: Scope = EVERYTHING
    query_maxlen: Annotated[
        int | None,
        SearchOption(
            "Cut and pad a query to this many tokens. By default all are kept.",
            lambda _, tokens: check_query_maxlen(tokens),
            rerank=True,
            commands=("search", "why"),
        ),
    ] = None
    fields: Annotated[
        tuple[str, ...] | None,
        SearchOption(
            "Of text, passage, metadata and metadata.PATH, by commas. By default all.",
            check_fields,
            rerank=True,
            commands=("search", "rerank"),
            accepts="Iterable[str] | None",
        ),
    ] = None
    normalize: Annotated[
        bool,
        SearchOption(
            "Divide scores by the number of query vectors.",
            check_flag,
            rerank=True,
            commands=("search", "rerank"),
        ),
    ] = False
    min_generation: Annotated[
        int,
        SearchOption(
            "Search this generation or a later one.",
            lambda name, number: 0 if number == 0 else check_count(name, number, 2**63),
            rerank=True,
            commands=(),
        ),
    ] = 0
    use_defaults: Annotated[
        bool, SearchOption("Use the settings that the index stores.", check_flag, commands=())
    ] = True
    explain: Annotated[
        bool,
        SearchOption(
            "Print each query token's match.", check_flag, rerank=True, commands=("search",)
        ),
    ] = False
    use_cache: Annotated[
        bool,
        SearchOption(
            "Reuse a repeated text's vectors, and earlier pages.",
            check_flag,
            rerank=True,
            commands=(),
        ),
    ] = True
    trace: Annotated[
        bool, SearchOption("Report what each stage did.", check_flag, rerank=True, commands=())
    ] = True
    offset: Annotated[
        int,
        SearchOption("Leave out this many of the first hits.", _check_offset, commands=("search",)),
    ] = 0
    min_score: Annotated[
        float | None,
        SearchOption(
            "Leave out the hits that score less.",
            lambda name, score: float(check_number(name, score, -inf, inf)),
            rerank=True,
            commands=("search", "rerank"),
        ),
    ] = None
    group_by: Annotated[
        str | None,
        SearchOption(
            "Give only the best hit for each value of this metadata field.",
            _check_group_by,
            commands=("search",),
        ),
    ] = None

    @property
    def depth(self) -> int:
        """The rank of the last hit."""
        return self.offset + self.settings.k


# The type and declaration of every search option but k, and each one's default.
OPTIONS = declared_options(SearchSettings) | declared_options(Scope) | declared_options(SearchSpec)
DEFAULTS = SETTING_DEFAULTS | Scope._field_defaults | SearchSpec._field_defaults
_RERANK_OPTIONS = {name for name, (_, option) in OPTIONS.items() if option.rerank}


class FieldSelection(NamedTuple):
    """The parts of each document that shards must read."""

    fields: tuple[str, ...] | None = None
    vectors: bool = False
    unbounded: bool = False  # the documents are known to fit the answer, so a reply has no limit
    only_given: bool = False  # leaves out the vectors that were made from a document's text

    def has(self, field: str) -> bool:
        return self.fields is None or field in self.fields

    @property
    def metadata_paths(self) -> list[str]:
        named = (each for each in self.fields or () if each.startswith("metadata."))
        return [each.removeprefix("metadata.") for each in named]

    @property
    def has_passage(self) -> bool:
        """The text brings the passage with it."""
        return self.has("text") or self.has("passage")


ALL_FIELDS, NO_FIELDS = FieldSelection(), FieldSelection(())


class Candidates(NamedTuple):
    """The documents to rerank. Exactly one of `ids` and `texts` is set."""

    ids: list[str] | None
    texts: list[str] | None


def search_spec(k: int, **options: Any) -> SearchSpec:
    settings: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, value in options.items():
        if name in SETTING_DEFAULTS:
            settings[name] = value  # SearchSettings checks it
        elif name not in OPTIONS:
            _check_names([name], OPTIONS, "a search")
        elif value is not DEFAULTS[name]:
            others[name] = OPTIONS[name][1].check(name, value)
    if "filter" in others or "ids" in others:
        others["scope"] = Scope(others.pop("filter", None), others.pop("ids", None))
    spec = SearchSpec(SearchSettings(k, **settings), **others)
    if spec.depth > (most := MAX_GROUPS if spec.group_by else MAX_K):
        which = "a search with group_by" if spec.group_by else "paging"
        raise InvalidArgument(
            f"offset and k add up to {spec.depth:,}, and {which} reaches {most:,}"
        )
    return spec


def rerank_spec(k: int | None, **options: Any) -> SearchSpec:
    _check_names(options, _RERANK_OPTIONS, "rerank")
    return search_spec(MAX_K if k is None else k, **options)


def ignored_option_warnings(spec: SearchSpec, is_text: bool) -> list[str]:
    """Returns a warning for each option that has no effect on this search."""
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


def _check_names(names: Iterable[str], known: Collection[str], call: str) -> None:
    for name in names:
        if name not in known:
            hint = ", ".join(get_close_matches(name[:100], known, 1) or sorted(known))
            raise InvalidArgument(f"{name!r:.60} is not an option of {call}; try {hint}")
