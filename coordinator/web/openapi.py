"""The OpenAPI description, made from the protobuf descriptors and their comments."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor import Descriptor

from coordinator.web import colbert
from coordinator.web.routes import Route
from coordinator.web.shapes import fields_of, reference

Schema = dict[str, Any]

_TEXT, _NUMBER, _WHOLE = {"type": "string"}, {"type": "number"}, {"type": "integer"}
_TIMEOUT = {"name": "timeout", "in": "query", "description": "In seconds.", "schema": _NUMBER}


def describe(routes: Sequence[Route], search: Route) -> Schema:
    paths: dict[str, Schema] = {}
    schemas: dict[str, Schema] = {}
    for route in routes:
        takes, gives = route.method.input_type, route.method.output_type
        body = reference(takes) if route.verb == "POST" else None
        about = _comments().get(route.method.full_name, "")
        operation = _operation(route.name, about, body, reference(gives))
        paths[route.path] = {route.verb.lower(): operation}
        for message in (takes, gives):
            _add_message(schemas, message, is_answer=message is gives)
    paths[colbert.PATH] = _colbert(search)
    return {
        "openapi": "3.1.0",
        "info": {"title": "latefleet", "version": version("latefleet")},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(name: str, about: str, takes: Schema | None, gives: Schema, *more: Schema) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    error = _object(error=_object(code=_TEXT, message=_TEXT))
    return {
        "operationId": name,
        "description": about,
        "parameters": [*more, _TIMEOUT],
        **({"requestBody": content(takes)} if takes else {}),
        "responses": {
            "200": {"description": "The answer.", **content(gives)},
            "default": {"description": "`code` is gRPC's name for the error.", **content(error)},
        },
    }


def _colbert(search: Route) -> Schema:
    about = "A search, answered as colbert-ai's server does. `prob` is a softmax of the scores."
    hit = _object(
        text=_TEXT, pid={"type": ["integer", "string"]}, rank=_WHOLE, score=_NUMBER, prob=_NUMBER
    )
    gives = _object(query={"type": ["string", "null"]}, topk={"type": "array", "items": hit})
    query = {"name": "query", "in": "query", "required": True, "schema": _TEXT}
    k = {"name": "k", "in": "query", "schema": _WHOLE}
    return {
        "get": _operation("colbert_get", about, None, gives, query, k),
        "post": _operation("colbert_post", about, reference(search.method.input_type), gives),
    }


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _add_message(schemas: dict[str, Schema], message: Descriptor, is_answer: bool) -> None:
    """Later versions may add fields to an answer, but a request may have no unknown field."""
    if message.name in schemas:
        return
    properties: dict[str, Schema] = {}
    schemas[message.name] = {
        "type": "object",
        "description": _comments().get(message.full_name, ""),
        "properties": properties,
        "additionalProperties": is_answer,
    }
    for name, (field, shape) in fields_of(message).items():
        schema = {"anyOf": [shape.schema, {"type": "null"}]} if field.has_presence else shape.schema
        comment = _comments().get(field.full_name)
        properties[name] = {**({"description": comment} if comment else {}), **schema}
        if "$ref" in shape.schema.get("items", shape.schema):
            assert field.message_type is not None
            _add_message(schemas, field.message_type, is_answer)


@cache
def _comments() -> dict[str, str]:
    """Returns the protos' comments, by the full name of a message, field or method."""
    return json.loads((files("latefleet.v1") / "comments.json").read_bytes())
