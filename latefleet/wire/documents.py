"""Converts documents, with their metadata and vectors."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from latefleet.api.errors import InvalidArgument
from latefleet.api.metadata import load_metadata
from latefleet.api.results import Document
from latefleet.v1 import indexing_pb2, retrieval_pb2

_FLOAT32 = np.dtype("<f4")


def fill_vectors(message: retrieval_pb2.TokenVectors, vectors: np.ndarray) -> None:
    message.dim = vectors.shape[1]
    message.data = vectors.astype(_FLOAT32, copy=False).tobytes()


def decode_vectors(vectors: retrieval_pb2.TokenVectors) -> np.ndarray:
    data = vectors.data
    if vectors.values:
        if data:
            raise InvalidArgument("vectors has both data and values; give one of them")
        data = np.array(vectors.values, _FLOAT32).tobytes()
    if not vectors.dim:
        raise InvalidArgument("vectors.dim is missing; give the length of one vector")
    if len(data) % (vectors.dim * _FLOAT32.itemsize):
        raise InvalidArgument(
            f"vectors holds {len(data) / _FLOAT32.itemsize:.10g} float32 numbers, "
            f"which is not a multiple of its dim, {vectors.dim}"
        )
    # This copies, because numba compiles its kernels again for read-only arrays.
    return np.frombuffer(bytearray(data), _FLOAT32).reshape(-1, vectors.dim)


def encode_documents(
    ids: Iterable[str], documents: Iterable[Document | None]
) -> list[retrieval_pb2.Document]:
    return [
        retrieval_pb2.Document(id=identifier)
        if document is None
        else fill_document(retrieval_pb2.Document(found=True), document)
        for identifier, document in zip(ids, documents, strict=True)
    ]


def decode_documents(messages: Iterable[retrieval_pb2.Document]) -> list[Document | None]:
    listed = list(messages)
    # One list parses faster than its items would.
    metadata = json.loads(f"[{','.join([each.metadata_json or '{}' for each in listed])}]")
    return [
        Document(each.id, each.text, own, _vectors_of(each)) if each.found else None
        for each, own in zip(listed, metadata, strict=True)
    ]


def encode_upsert(documents: Iterable[Document]) -> indexing_pb2.UpsertRequest:
    request = indexing_pb2.UpsertRequest()
    for document in documents:
        fill_document(request.documents.add(), document)
    return request


def encode_update(patches: Iterable[Document]) -> indexing_pb2.UpdateRequest:
    request = indexing_pb2.UpdateRequest()
    for patch in patches:
        request.patches.add(id=patch.id, metadata_json=dump_metadata(patch.metadata))
    return request


def decode_written(
    messages: Iterable[indexing_pb2.NewDocument | indexing_pb2.Patch],
) -> list[dict[str, Any]]:
    documents = []
    for position, each in enumerate(messages):
        where = f"document {position} of the batch"
        try:
            document: dict[str, Any] = {
                "id": each.id,
                "metadata": load_metadata(each.metadata_json),
            }
            if isinstance(each, indexing_pb2.NewDocument):
                document["text"] = each.text if each.HasField("text") else None
                document["vectors"] = _vectors_of(each)
        except InvalidArgument as error:
            raise InvalidArgument(f"{where}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"{where}: metadata_json is not valid JSON: {error}") from None
        documents.append(document)
    return documents


def fill_document(message: Any, document: Document) -> Any:
    message.id, message.text = document.id, document.text
    if document.metadata:
        message.metadata_json = dump_metadata(document.metadata)
    if document.vectors is not None:
        fill_vectors(message.vectors, document.vectors)
    return message


def _vectors_of(message: retrieval_pb2.Document | indexing_pb2.NewDocument) -> np.ndarray | None:
    return decode_vectors(message.vectors) if message.HasField("vectors") else None


def dump_metadata(metadata: dict[str, Any]) -> str:
    return json.dumps(metadata) if metadata else ""
