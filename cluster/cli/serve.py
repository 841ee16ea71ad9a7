"""`latefleet serve`."""

import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated, Literal

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.terminal import print_json, print_note
from latefleet.addresses import DEFAULT_ADDRESS
from latefleet.errors import InvalidArgument

MAX_SHARDS = 1024
_SHARD_RUNTIME_BYTES = 256 * 2**20  # about what Python, Ray and the kernels take, with no index


def serve(
    index: Annotated[str, Argument(help="The index's folder.")],
    shards: Annotated[
        int, Option(min=1, max=MAX_SHARDS, help="Processes to divide the index among.")
    ] = 1,
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        Option(help="Where shards search and queries are encoded. auto uses Ray's free GPUs."),
    ] = "auto",
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Port 0 takes any free one.")
    ] = DEFAULT_ADDRESS,
    allow_remote: Annotated[
        bool,
        Option("--allow-remote", help="Listen beyond loopback, though anyone may then search."),
    ] = False,
    ray_address: Annotated[
        str | None, Option(help="A Ray cluster to run on. By default a private one is started.")
    ] = None,
    model: options.Model = None,
    json: options.Json = False,
) -> None:
    """Serve an index over gRPC, until SIGINT or SIGTERM."""
    from cluster.listening import check_listen_address
    from cluster.ray_runtime import connect
    from cluster.signals import handling_stop_signals, interrupt
    from latefleet.index.devices import choose_device

    with suppress(KeyboardInterrupt), handling_stop_signals(interrupt):
        host, port = check_listen_address(listen, allow_remote)
        if ray_address is None:
            _check_memory(shards)
            if device == "cuda":
                choose_device(device)  # refuses before Ray starts
        from latefleet.index.reader import Index

        opened = Index.open(index)
        plural = "s" * (shards > 1)
        layout = f"{opened.documents:,} documents on {shards} shard{plural}"

        print_note(f"loading {layout}")
        stdout = sys.stdout
        with connect(ray_address):
            from cluster.serving import Deployment

            for address in Deployment(opened, shards, device, model, host, port).addresses():
                with redirect_stdout(stdout):
                    if json:
                        print_json({"address": address, "generation": opened.generation})
                    else:
                        print(f"ready: serving {layout} at {address}", flush=True)


def _check_memory(shards: int) -> None:
    import psutil

    most = max(1, psutil.virtual_memory().total // _SHARD_RUNTIME_BYTES)
    if shards > most:
        raise InvalidArgument(
            f"{shards:,} shard processes do not fit this machine's memory; pass --shards {most:,} "
            "or fewer, or use a larger cluster with --ray-address"
        )
