"""The OpenAPI description, made from the protobuf descriptors and their comments."""

import json
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from google.protobuf.descriptor import Descriptor

from coordinator.web import colbert
from coordinator.web.json_mapping import fields_of, reference
from coordinator.web.routes import Route

Schema = dict[str, Any]

_TEXT, _NUMBER, _INTEGER = {"type": "string"}, {"type": "number"}, {"type": "integer"}
_TIMEOUT = {"name": "timeout", "in": "query", "description": "In seconds.", "schema": _NUMBER}


def describe(routes: Sequence[Route], search: Route) -> Schema:
    paths: dict[str, Schema] = {}
    schemas: dict[str, Schema] = {}
    for route in routes:
        request, response = route.method.input_type, route.method.output_type
        body = reference(request) if route.verb == "POST" else None
        summary = _comments().get(route.method.full_name, "")
        operation = _operation(route.name, summary, body, reference(response))
        paths[route.path] = {route.verb.lower(): operation}
        for message in (request, response):
            _add_message(schemas, message, is_response=message is response)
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


def _operation(
    name: str, summary: str, request: Schema | None, response: Schema, *more: Schema
) -> Schema:
    def content(schema: Schema) -> Schema:
        return {"content": {"application/json": {"schema": schema}}}

    error = _object(error=_object(code=_TEXT, message=_TEXT))
    return {
        "operationId": name,
        "description": summary,
        "parameters": [*more, _TIMEOUT],
        **({"requestBody": content(request)} if request else {}),
        "responses": {
            "200": {"description": "The answer.", **content(response)},
            "default": {"description": "`code` is gRPC's name for the error.", **content(error)},
        },
    }


def _colbert(search: Route) -> Schema:
    summary = "A search, answered as colbert-ai's server does. `prob` is a softmax of the scores."
    hit = _object(
        text=_TEXT, pid={"type": ["integer", "string"]}, rank=_INTEGER, score=_NUMBER, prob=_NUMBER
    )
    response = _object(query={"type": ["string", "null"]}, topk={"type": "array", "items": hit})
    query = {"name": "query", "in": "query", "required": True, "schema": _TEXT}
    k = {"name": "k", "in": "query", "schema": _INTEGER}
    return {
        "get": _operation("colbert_get", summary, None, response, query, k),
        "post": _operation("colbert_post", summary, reference(search.method.input_type), response),
    }


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _add_message(schemas: dict[str, Schema], message: Descriptor, is_response: bool) -> None:
    """Later versions may add fields to an answer, but a request may have no unknown field."""
    if message.name in schemas:
        return
    properties: dict[str, Schema] = {}
    schemas[message.name] = {
        "type": "object",
        "description": _comments().get(message.full_name, ""),
        "properties": properties,
        "additionalProperties": is_response,
    }
    for name, (field, mapping) in fields_of(message).items():
        schema = (
            {"anyOf": [mapping.schema, {"type": "null"}]} if field.has_presence else mapping.schema
        )
        comment = _comments().get(field.full_name)
        properties[name] = {**({"description": comment} if comment else {}), **schema}
        if "$ref" in mapping.schema.get("items", mapping.schema):
            assert field.message_type is not None
            _add_message(schemas, field.message_type, is_response)


@cache
def _comments() -> dict[str, str]:
    """Returns the protos' comments, by the full name of a message, field or method."""
    return json.loads((files("latefleet.v1") / "comments.json").read_bytes())
