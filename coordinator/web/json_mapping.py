"""How each protobuf message looks in JSON. A new message or field needs no code here.

protobuf's own mapping would quote 64-bit numbers, and leave metadata as JSON inside a string.
"""

import json
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from latefleet import wire
from latefleet.api.errors import InvalidArgument
from latefleet.v1 import retrieval_pb2

_EMBEDDED = "_json"  # ends the name of a string that holds a JSON object
_WHOLE_NUMBERS = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}


class JsonMapping(NamedTuple):
    schema: dict[str, Any]
    read: Callable[[Any, str], Any]  # takes a JSON value and its path, for error messages
    write: Callable[[Any], Any] = lambda value: value


def read_message(descriptor: Descriptor, given: Any, path: str = "") -> dict[str, Any]:
    """Returns the arguments for the message's constructor. A null counts as a field left out."""
    fields, arguments = fields_of(descriptor), {}
    for name, value in _expect(dict, "an object", given, path or "the body").items():
        where = f"{path}.{name}" if path else name
        if name not in fields:
            known = get_close_matches(name[:100], fields, 1) or fields
            raise InvalidArgument(f"{where!r:.100} is not a field; try {', '.join(known) or '{}'}")
        if value is not None:
            field, mapping = fields[name]
            arguments[field.name] = mapping.read(value, where)
    for choice in descriptor.oneofs:
        if len(both := [each.name for each in choice.fields if each.name in arguments]) > 1:
            raise InvalidArgument(f"{path or 'the body'} has {' and '.join(both)}; give only one")
    return arguments


def write_message(message: Message) -> dict[str, Any]:
    written = {
        name: None
        if field.has_presence and not message.HasField(field.name)
        else mapping.write(getattr(message, field.name))
        for name, (field, mapping) in fields_of(message.DESCRIPTOR).items()
    }
    if (passage := written.get("passage")) and passage["text"] is None:  # gRPC sends it only once
        passage["text"] = written["text"]
    return written


def dump(answer: dict[str, Any]) -> str:
    """Converts one vector at a time, since json's C code holds the GIL until it calls Python."""
    return json.dumps(answer, default=lambda rows: list(rows) if rows.ndim > 1 else rows.tolist())


@cache
def fields_of(descriptor: Descriptor) -> dict[str, tuple[FieldDescriptor, JsonMapping]]:
    """Returns each field and its mapping, by the field's name in JSON."""
    return {each.name.removesuffix(_EMBEDDED): (each, _mapping(each)) for each in descriptor.fields}


def reference(descriptor: Descriptor) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{descriptor.name}"}


def _mapping(field: FieldDescriptor) -> JsonMapping:
    if field.message_type is retrieval_pb2.Stage.DESCRIPTOR:
        return _STAGES
    one = _single(field)
    if not field.is_repeated:
        return one

    def read(values: Any, path: str) -> list:
        items = enumerate(_expect(list, "a list", values, path))
        return [one.read(value, f"{path}[{at}]") for at, value in items]

    return JsonMapping(
        {"type": "array", "items": one.schema}, read, lambda v: list(map(one.write, v))
    )


def _single(field: FieldDescriptor) -> JsonMapping:
    if (message := field.message_type) is None:
        if field.cpp_type in _WHOLE_NUMBERS:
            return _whole_number(_WHOLE_NUMBERS[field.cpp_type])
        return _OBJECT if field.name.endswith(_EMBEDDED) else _SCALARS[field.type]
    if message is retrieval_pb2.TokenVectors.DESCRIPTOR:
        return _VECTORS
    if message is retrieval_pb2.Strings.DESCRIPTOR:
        _, values = fields_of(message)["values"]
        return JsonMapping(
            values.schema, lambda *given: {"values": values.read(*given)}, NotImplemented
        )
    return JsonMapping(
        reference(message), lambda *given: read_message(message, *given), write_message
    )


def _expect(kind: type, name: str, value: Any, path: str) -> Any:
    if type(value) is not kind:
        raise InvalidArgument(f"{path} must be {name}, not {json.dumps(value):.60}")
    return value


def _whole_number(allowed: range) -> JsonMapping:
    def read(value: Any, path: str) -> int:
        number = int(value) if type(value) is float and value.is_integer() else value
        if _expect(int, "a whole number", number, path) not in allowed:
            raise InvalidArgument(f"{path} is out of range, at {value!r:.30}")
        return number

    return JsonMapping({"type": "integer", **({} if allowed.start else {"minimum": 0})}, read)


def _read_number(value: Any, path: str) -> float:
    # This goes through text, since float() refuses a huge whole number.
    return float(str(value)) if type(value) is int else _expect(float, "a number", value, path)


def _read_text(value: Any, path: str) -> str:
    try:
        _expect(str, "a string", value, path).encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{path} has half a surrogate pair at {error.start}") from None
    return value


def _read_vectors(rows: Any, path: str) -> Message:
    is_table = type(rows) is list and all(type(row) is list for row in rows)
    if not (is_table and len({*map(len, rows)}) == 1 and rows[0]):
        raise InvalidArgument(f"{path} must be a list of vectors, each a list of the same length")
    if any({*map(type, row)} - {int, float} for row in rows):
        raise InvalidArgument(f"{path} must hold only numbers")
    vectors = retrieval_pb2.TokenVectors()
    try:
        with np.errstate(over="raise"):
            wire.fill_vectors(vectors, np.array(rows, np.float32))
    except ArithmeticError:
        raise InvalidArgument(f"{path} holds a number that does not fit float32") from None
    return vectors


_SCALARS = {
    FieldDescriptor.TYPE_STRING: JsonMapping({"type": "string"}, _read_text),
    FieldDescriptor.TYPE_DOUBLE: JsonMapping({"type": "number"}, _read_number),
    FieldDescriptor.TYPE_BOOL: JsonMapping(
        {"type": "boolean"}, lambda *given: _expect(bool, "true or false", *given)
    ),
}
_OBJECT = JsonMapping(
    {"type": "object", "description": "Any JSON object."},
    lambda *given: json.dumps(_expect(dict, "an object", *given)),
    lambda text: json.loads(text) if text else {},
)
_VECTORS = JsonMapping(
    {"type": "array", "items": {"type": "array", "items": {"type": "number"}}},
    _read_vectors,
    wire.decode_vectors,  # `dump` turns the array into lists
)
_STAGES = JsonMapping(
    {"type": "object", "additionalProperties": {"type": "number"}},
    NotImplemented,  # no request has a trace
    lambda stages: {stage.name: stage.ms for stage in stages},
)
