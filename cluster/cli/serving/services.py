"""`latefleet find` and `latefleet stop`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.terminal import print_json, printable

if TYPE_CHECKING:
    from cluster.serving.controller import Service

DEFAULT_NAME = "default"
Name = Annotated[str, Argument(help="As given to `serve --name`.")]
RayAddress = Annotated[str, Option(help="The Ray cluster that it runs on.")]


def find(
    name: Name = DEFAULT_NAME, ray_address: RayAddress = "auto", json: options.Json = False
) -> None:
    """Show where a detached service listens."""
    from cluster.runtime.startup import connect

    with connect(ray_address):
        from cluster.serving import detached

        service = detached.find(name)
    print_service(service, json)


def stop(
    name: Name = DEFAULT_NAME,
    ray_address: RayAddress = "auto",
    this_node: Annotated[
        bool, Option("--this-node", help="End only the coordinators here, as before a shutdown.")
    ] = False,
    json: options.Json = False,
) -> None:
    """End a detached service, once it has answered the requests that it holds."""
    from cluster.runtime.startup import connect

    with connect(ray_address):
        from cluster.serving import detached

        (detached.drain_here if this_node else detached.stop)(name)
    print_json({"stopped": name}) if json else print(printable(f"stopped {name}"))


def print_service(service: "Service", json: bool) -> None:
    if json:
        report = {"address": service.addresses[0], "generation": service.generation}
        places = {"addresses": service.addresses, "metrics": service.metrics, "http": service.http}
        print_json(report | places | {"name": service.name} | service.layout._asdict())
    else:
        where = ", ".join([*service.addresses, *service.http])
        print(
            printable(f"ready: serving {service.index} on {service.layout} at {where}"), flush=True
        )
