"""A route for each method of a gRPC service."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from coordinator.web.context import HttpContext
from coordinator.web.json_mapping import read_message, write_message


@dataclass(frozen=True, slots=True)
class Route:
    method: MethodDescriptor
    handler: Callable[[Message, HttpContext], Message]

    @property
    def name(self) -> str:
        """The method's name in snake case, as in the Python clients."""
        return re.sub("(?<!^)(?=[A-Z])", "_", self.method.name).lower()

    @property
    def path(self) -> str:
        return f"/v1/{self.name}"

    @property
    def verb(self) -> str:
        return "GET" if self.method.name == "Status" else "POST"

    @property
    def grpc_path(self) -> str:
        return f"/{self.method.containing_service.full_name}/{self.method.name}"

    def answer(self, given: Any, context: HttpContext) -> dict[str, Any]:
        kind = self.method.input_type
        request = GetMessageClass(kind)(**read_message(kind, given))
        return write_message(self.handler(request, context))


def routes_of(servicers: Mapping[str, object]) -> list[Route]:
    """`servicers` maps the full name of each service to its servicer."""
    return [
        Route(method, getattr(servicer, method.name))
        for name, servicer in servicers.items()
        for method in descriptor_pool.Default().FindServiceByName(name).methods
    ]
