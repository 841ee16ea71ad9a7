"""Checks the documents of an upsert, and the settings that an index may store as its defaults."""

import json
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from typing import Any, TypeAlias

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.filters import Filter
from latefleet.api.metadata import plain
from latefleet.api.requests import as_array, as_filter, as_list, check_ids, check_unicode
from latefleet.api.results import Document
from latefleet.api.settings import SearchSettings

MAX_ABANDONED_WRITES = 1_000  # unanswered writes that a request lists, or an index records
_MAX_WRITE_ID_CHARACTERS = 64
MAX_WRITE_DOCUMENTS = 10_000
MAX_WRITE_BYTES = 2**27  # of ids, text, metadata and float32 vectors
MAX_ID_CHARACTERS = 1024
MAX_TEXT_CHARACTERS = 2**24
MAX_METADATA_DEPTH = 16
STORED_SETTINGS = ("k", "ncells", "centroid_threshold", "ndocs", "effort")
_MAX_INTEGER_BITS = 1024
_JSON_TYPES = frozenset({str, int, float, bool, list, dict, type(None)})
_KEYS = ("id", "text", "metadata", "vectors")

NewDocument: TypeAlias = Document | Mapping[str, Any]


def check_documents(documents: Iterable[NewDocument]) -> list[Document]:
    given = as_list(documents, "documents")
    if len(given) > MAX_WRITE_DOCUMENTS:
        raise InvalidArgument(
            f"the batch has {len(given):,} documents; send at most {MAX_WRITE_DOCUMENTS:,} at once"
        )
    checked: dict[str, Document] = {}
    size = 0
    for position, each in enumerate(given):
        try:
            document = check_document(each)
        except InvalidArgument as error:
            raise InvalidArgument(f"document {position} of the batch: {error}") from None
        if checked.setdefault(document.id, document) is not document:
            raise InvalidArgument(f"the batch has the id {document.id!r} twice; keep one")
        if (size := size + size_of(document)) > MAX_WRITE_BYTES:
            raise InvalidArgument(f"the batch is over {MAX_WRITE_BYTES // 2**20} MiB; split it")
    return list(checked.values())


def check_document(given: NewDocument) -> Document:
    if isinstance(given, Document):
        given = {key: getattr(given, key) for key in _KEYS}
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"it must be a dict with {', '.join(_KEYS)}, not {given!r:.60}")
    if unknown := [key for key in given if key not in _KEYS]:
        raise InvalidArgument(
            f"{unknown[0]!r:.60} is none of {', '.join(_KEYS)}; put other fields in metadata"
        )
    id_, text, metadata, vectors = map(given.get, _KEYS)
    if not isinstance(id_, str) or not 1 <= len(id_) <= MAX_ID_CHARACTERS:
        raise InvalidArgument(
            f"its id must be text of 1 to {MAX_ID_CHARACTERS:,} characters, not {id_!r:.60}"
        )
    if text is None and vectors is None:
        raise InvalidArgument(f"{id_!r} has neither text nor vectors")
    text, metadata = "" if text is None else text, {} if metadata is None else metadata
    if not isinstance(text, str) or len(text) > MAX_TEXT_CHARACTERS:
        raise InvalidArgument(
            f"its text must be a string of up to {MAX_TEXT_CHARACTERS:,} characters"
        )
    if not isinstance(metadata, Mapping):
        raise InvalidArgument(f"its metadata must be an object, not {metadata!r:.60}")
    check_unicode(id_, "its id")
    check_unicode(text, "its text")
    return Document(id_, text, _as_json(metadata), None if vectors is None else _matrix(vectors))


def check_patches(patches: Iterable[Mapping[str, Any]]) -> list[Document]:
    """Each document that it returns has only an id and, as its metadata, a JSON merge patch."""
    given = as_list(patches, "patches")
    for position, each in enumerate(given):
        is_patch = isinstance(each, Mapping) and each.keys() == {"id", "metadata"}
        if not is_patch or each["metadata"] is None:
            raise InvalidArgument(
                f"document {position} of the batch: an update is a dict of id and metadata, and "
                "nothing else; upsert a document to change its text or vectors"
            )
    return check_documents({**each, "text": ""} for each in given)


def check_deletion(
    ids: Iterable[str] | None, filter: Mapping[str, Any] | Filter | None
) -> list[str] | Filter:
    if (ids is None) == (filter is None):
        raise InvalidArgument("give either ids or a filter, to say what to delete")
    if ids is not None:
        return check_ids(ids)
    if (checked := as_filter(filter)) is None:
        raise InvalidArgument("an empty filter would delete every document; give a condition")
    return checked


def size_of(document: Document) -> int:
    vectors = 0 if document.vectors is None else 4 * document.vectors.size
    return len(f"{document.id}{document.text}{json.dumps(document.metadata)}".encode()) + vectors


def check_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(defaults, Mapping) or defaults.keys() - STORED_SETTINGS:
        raise InvalidArgument(f"the defaults must be a dict of {', '.join(STORED_SETTINGS)}")
    given = {name: value for name, value in defaults.items() if value is not None}
    SearchSettings(**given)
    return {name: np.asarray(value).item() for name, value in given.items()}


def _as_json(value: Any, depth: int = 0, key: str = "metadata") -> Any:
    """Converts metadata to JSON types. `key` is the nearest key, for error messages."""
    if depth > MAX_METADATA_DEPTH + 1:
        raise InvalidArgument(f"its metadata nests more than {MAX_METADATA_DEPTH} levels deep")
    if type(value) not in _JSON_TYPES:
        value = plain(value)
    if isinstance(value, str):
        check_unicode(value, "its metadata")
    elif isinstance(value, int):
        if value.bit_length() > _MAX_INTEGER_BITS:
            raise InvalidArgument(
                f"its metadata holds an integer of over {_MAX_INTEGER_BITS:,} bits"
            )
    elif isinstance(value, list | tuple):
        return [_as_json(each, depth + 1, key) for each in value]
    elif isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        check_unicode("".join(value), "a key of its metadata")
        return {name: _as_json(each, depth + 1, name) for name, each in value.items()}
    elif not (value is None or (isinstance(value, float) and isfinite(value))):
        raise InvalidArgument(
            f"{key!r:.60} holds {type(value).__name__} {value!r:.60}, which JSON cannot; "
            "convert it, or leave it out of the metadata"
        )
    return value


def _matrix(vectors: Any) -> np.ndarray:
    try:
        matrix = as_array(vectors).astype(np.float32, casting="same_kind", copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"its vectors are not an array of real numbers: {error}") from None
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise InvalidArgument(f"its vectors must have the shape [tokens, dim], not {matrix.shape}")
    return matrix


def check_write_ids(write_id: str, abandoned: Sequence[str]) -> None:
    if len(abandoned) > MAX_ABANDONED_WRITES:
        raise InvalidArgument(f"abandoned_writes takes at most {MAX_ABANDONED_WRITES:,} ids")
    if not all(abandoned) or max(map(len, [write_id, *abandoned])) > _MAX_WRITE_ID_CHARACTERS:
        raise InvalidArgument(f"the id of a write has 1 to {_MAX_WRITE_ID_CHARACTERS} characters")
