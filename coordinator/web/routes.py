"""A route for each method of a gRPC service."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from coordinator.web.context import Context
from coordinator.web.shapes import read_message, write_message


@dataclass(frozen=True, slots=True)
class Route:
    method: MethodDescriptor
    handler: Callable[[Message, Context], Message]

    @property
    def name(self) -> str:
        """As in the Python clients."""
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

    def answer(self, given: Any, context: Context) -> dict[str, Any]:
        kind = self.method.input_type
        request = GetMessageClass(kind)(**read_message(kind, given))
        return write_message(self.handler(request, context))


def routes_of(service: ServiceDescriptor, servicer: object) -> Iterator[Route]:
    return (Route(method, getattr(servicer, method.name)) for method in service.methods)
