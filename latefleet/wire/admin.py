"""Converts statuses, scale requests, and messages that hold only scalars."""

from collections.abc import MutableSequence
from dataclasses import asdict, fields
from typing import Any, TypeVar

from latefleet.api.requests import check_scale
from latefleet.api.status import ShardStatus, Status
from latefleet.v1 import admin_pb2

Flat = TypeVar("Flat")


def decode_flat(kind: type[Flat], message: Any) -> Flat:
    """Fills a dataclass from the message's fields of the same names: scalars or lists of them."""
    values = (getattr(message, field.name) for field in fields(kind))  # type: ignore[arg-type]
    return kind(*[list(each) if isinstance(each, MutableSequence) else each for each in values])


def given_fields(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def encode_scale(
    shards: int | None, replicas: int | None, wait: float | None
) -> admin_pb2.ScaleRequest:
    check_scale(shards, replicas, wait)
    return admin_pb2.ScaleRequest(shards=shards, replicas=replicas, wait_seconds=wait)


def encode_status(status: Status) -> admin_pb2.StatusResponse:
    return admin_pb2.StatusResponse(**asdict(status))


def decode_status(response: admin_pb2.StatusResponse) -> Status:
    values = {field.name: getattr(response, field.name) for field in fields(Status)}
    values["shards"] = tuple(decode_flat(ShardStatus, each) for each in response.shards)
    values["search_defaults"] = given_fields(response.search_defaults)
    return Status(**values)
