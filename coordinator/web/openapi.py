"""The OpenAPI description, made from the protobuf descriptors and their comments."""

import ast
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.resources import files
from itertools import pairwise
from typing import Any

from google.protobuf.descriptor import Descriptor, MethodDescriptor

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
        operation = _operation(route.name, _about(route.method), body, reference(gives))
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
    """Answers may gain fields, and requests may have no others."""
    if message.name in schemas:
        return
    comments = _comments(message.file.name)
    properties: dict[str, Schema] = {}
    schemas[message.name] = {
        "type": "object",
        "description": comments.get(message.name, ""),
        "properties": properties,
        "additionalProperties": is_answer,
    }
    for name, (field, shape) in fields_of(message).items():
        schema = {"anyOf": [shape.schema, {"type": "null"}]} if field.has_presence else shape.schema
        comment = comments.get(f"{message.name}.{field.name}")
        properties[name] = {**({"description": comment} if comment else {}), **schema}
        if "$ref" in shape.schema.get("items", shape.schema):
            assert field.message_type is not None
            _add_message(schemas, field.message_type, is_answer)


def _about(method: MethodDescriptor) -> str:
    service = method.containing_service
    stubs = import_module(service.file.name.replace("/", ".").replace(".proto", "_pb2_grpc"))
    comment = getattr(getattr(stubs, f"{service.name}Servicer"), method.name).__doc__
    return " ".join((comment or "").split())


@cache
def _comments(proto: str) -> dict[str, str]:
    """By `Message` and `Message.field`. Descriptors drop comments, but the type stubs keep them."""
    stub = files("latefleet") / proto.removeprefix("latefleet/").replace(".proto", "_pb2.pyi")
    classes = [n for n in ast.parse(stub.read_bytes()).body if isinstance(n, ast.ClassDef)]
    return {name: " ".join(text.split()) for n in classes for name, text in _docstrings(n) if text}


def _docstrings(message: ast.ClassDef) -> Iterator[tuple[str, str | None]]:
    yield message.name, ast.get_docstring(message)
    for member, following in pairwise(message.body):
        match member, following:
            case ast.FunctionDef() as function, _:
                yield f"{message.name}.{function.name}", ast.get_docstring(function)
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield f"{message.name}.{name}", text
