"""`latefleet serve`."""

import os
import re
import sys
import uuid
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TextIO

from typer import Argument, Option

from cluster.cli import options
from cluster.cli.serving.services import DEFAULT_NAME, print_service
from cluster.cli.terminal import print_note
from latefleet.api.addresses import DEFAULT_ADDRESS
from latefleet.api.errors import InvalidArgument
from latefleet.api.settings import MAX_CONCURRENT, MAX_QUEUED, MAX_REPLICAS, MAX_SHARDS

if TYPE_CHECKING:
    from cluster.serving.actors import ServiceSpec

_AUTOSCALER_SECONDS = 300.0
_SAVED = "Left out, what `scale` last set, or 1."
_FITTED = "Left out, as many as suit the machine share one."


def serve(
    index: Annotated[str, Argument(help="The index's folder or URL.")],
    shards: Annotated[
        int | None, Option(min=1, max=MAX_SHARDS, help=f"Parts to divide the index into. {_SAVED}")
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, max=MAX_REPLICAS, help=f"Processes for each shard. {_SAVED}")
    ] = None,
    coordinators: Annotated[
        int | None,
        Option(
            min=1, max=64, help=f"Processes that take calls, each on its own address. {_FITTED}"
        ),
    ] = None,
    coordinator_resource: Annotated[
        str | None,
        Option(metavar="NAME", help="Run a coordinator on each node that offers this resource."),
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        Option(help="Where shards search and queries are encoded. auto uses Ray's free GPUs."),
    ] = "auto",
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Port 0 takes any free one.")
    ] = DEFAULT_ADDRESS,
    http: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve the JSON API and the console here.")
    ] = None,
    http_name: Annotated[
        list[str] | None,
        Option(help="A host name that --http answers to without tokens or TLS. Repeat it."),
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
    ] = None,
    health: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Answer gRPC health checks here too, without TLS."),
    ] = None,
    audit: Annotated[
        float,
        Option(metavar="SHARE", help="Repeat this share of searches exhaustively, for recall."),
    ] = 0.0,
    tokens_file: Annotated[
        Path | None, Option(help="ROLE:TOKEN on each line. By default, LATEFLEET_TOKENS.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="The server's PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its PEM key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(help="Demand of every client a certificate from these authorities.")
    ] = None,
    allow_remote: Annotated[
        bool,
        Option("--allow-remote", help="Listen beyond loopback without TLS or authentication."),
    ] = False,
    max_concurrent: Annotated[
        int, Option(min=1, max=1024, help="Requests that a coordinator works on at once.")
    ] = MAX_CONCURRENT,
    max_queued: Annotated[
        int, Option(min=0, max=100_000, help="Requests that may wait. More are refused.")
    ] = MAX_QUEUED,
    log_requests: Annotated[bool, Option("--log-requests", help="Log every call.")] = False,
    ray_address: Annotated[
        str | None, Option(help="A Ray cluster to run on. By default a private one is started.")
    ] = None,
    name: Annotated[str, Option(help="Names the service and its saved layout.")] = DEFAULT_NAME,
    detach: Annotated[
        bool, Option("--detach", help="Return when it serves, and leave it running on Ray.")
    ] = False,
    take_over: Annotated[
        bool,
        Option(
            "--take-over",
            help="For a supervisor that restarts this command: keep what runs under --name, and "
            "its saved layout, and leave it running on exit.",
        ),
    ] = False,
    shard_cpus: Annotated[float, Option(help="CPUs that each replica reserves.")] = 0.0,
    gpu_share: Annotated[
        float, Option(help="Of a GPU, for each replica. Left out, it leaves room to scale.")
    ] = 0.0,
    from_disk: Annotated[
        bool, Option("--from-disk", help="Let a shard be larger than its node's memory.")
    ] = False,
    wait: options.Wait = None,
    model: options.Model = None,
    json: options.Json = False,
) -> None:
    """Serve an index over gRPC, until SIGINT or SIGTERM."""
    from cluster.runtime.signals import handling_stop_signals, interrupt

    with suppress(KeyboardInterrupt), handling_stop_signals(interrupt):
        from cluster.runtime.startup import connect
        from cluster.serving.layout import Layout, load_layout
        from cluster.serving.listening import check_listen_address
        from coordinator.rpc.access import Access
        from coordinator.server import ServerOptions
        from latefleet.api.requests import check_wait
        from latefleet.devices import choose_device
        from latefleet.index.reader import Index
        from shard_worker.rpc.secret import Secret

        _check_ray_flags(name, detach, take_over, ray_address, shard_cpus)
        if not 0 <= gpu_share <= 1 or (gpu_share and device == "cpu"):
            raise InvalidArgument("--gpu-share must be from 0 to 1, and not with --device cpu")
        check_wait(wait)
        access = Access.read(tokens_file, tls_cert, tls_key, tls_client_ca)
        if not 0 <= audit <= 1 or (audit and not metrics):
            raise InvalidArgument("--audit must be from 0 to 1, such as 0.01, and needs --metrics")
        may_be_remote = allow_remote or access.is_safe_remotely
        public = check_listen_address(listen, may_be_remote)
        web = check_listen_address(http, may_be_remote, "--http") if http else None
        counts = check_listen_address(metrics, allow_remote, "--metrics") if metrics else None
        if web and web[1] and web in (public, counts):
            raise InvalidArgument(f"--http needs a port of its own, not {web[1]}")
        probes = check_listen_address(health, True, "--health") if health else None
        if probes and (not probes[1] or probes in (public, counts, web)):
            raise InvalidArgument(f"--health needs a port of its own, not {probes[1]}")
        is_movable = ray_address and ip_address(public[0]).is_unspecified
        if coordinator_resource and (coordinators or not is_movable):
            raise InvalidArgument(
                "--coordinator-resource needs --ray-address and --listen 0.0.0.0:PORT, and "
                "replaces --coordinators"
            )
        names = tuple(each.partition(":")[0].lower() for each in [*(http_name or ()), http or ""])
        server = ServerOptions(
            public, counts, access, max_concurrent, max_queued, log_requests, web, names, audit
        )
        server = replace(server, health=probes)
        opened = Index.open(index)
        location = str(Path(index).resolve()) if opened.store.is_local else opened.store.location
        saved = None if shards and replicas and not take_over else load_layout(location, name)
        layout = saved if saved and take_over else (saved or Layout()).changed(shards, replicas)
        if model is not None and Path(model).exists():
            model = str(Path(model).resolve())  # workers may have another working folder

        print_note(f"loading {opened.documents:,} documents on {layout}")
        stdout = sys.stdout
        with connect(ray_address):
            import ray

            from cluster.runtime.nodes import smallest_gpu_bytes, survey_nodes
            from cluster.serving import detached
            from cluster.serving.actors import ServiceSpec
            from cluster.serving.processes import choose_processes
            from coordinator.actor import CoordinatorPlan
            from coordinator.processes.siblings import Process

            node = ray.get_runtime_context().get_node_id()
            own = survey_nodes()[node]
            if ray_address is None and device == "cuda" and not own.total.get("GPU"):
                choose_device(device)  # names the cause, but takes seconds to import torch
            if coordinators is None and coordinator_resource is None:
                gpu_bytes = smallest_gpu_bytes({} if device == "cpu" else {node: own})
                processes = choose_processes(own, bool(opened.encoder), gpu_bytes)
                server = replace(server, process=Process(uuid.uuid4().hex, total=processes))
            coordinator = CoordinatorPlan(
                index=location,
                encoder=opened.encoder,
                model=model,
                options=server,
                secret=Secret.make(tls=access.certificate is not None),
                hold_log=not detach,
                environment={n: v for n, v in os.environ.items() if n.startswith("OTEL_")},
            )
            spec = ServiceSpec(
                name=name,
                prefix=detached.prefix_of(name) if detach or take_over else f"{uuid.uuid4().hex}/",
                detached=detach or take_over,
                index=location,
                layout=layout,
                device=device,
                coordinator=coordinator,
                coordinators=coordinators or 1,
                encoder_threads=int(os.environ.get("OMP_NUM_THREADS") or 0),
                launch_node=node,
                shard_cpus=shard_cpus,
                gpu_share=gpu_share,
                # On one machine, all replicas and layouts share one copy of the mapped files.
                reserves_vectors=bool(ray_address) and not from_disk,
                wait_seconds=_AUTOSCALER_SECONDS * bool(ray_address) if wait is None else wait,
                coordinator_resource=coordinator_resource,
                is_supervised=take_over,
                requires_gpus=bool(ray_address),
            )
            if detach:
                service = detached.start(spec)
            else:
                _run_in_foreground(spec, stdout, json)
        print_service(service, json)


def _run_in_foreground(spec: "ServiceSpec", stdout: TextIO, json: bool) -> None:
    """Controls the service from this process until interrupted, and prints where it is."""
    from cluster.serving.controller import Controller
    from cluster.serving.detached import take_over

    spec, publish = take_over(spec) if spec.detached else (spec, None)
    controller, printed = Controller(spec), None
    try:
        while True:
            if publish:
                publish(controller.service)
            controller.step()
            service = controller.service
            is_complete = service and len(service.addresses) >= spec.coordinators
            if service and is_complete and service.addresses != printed:
                printed = service.addresses
                with redirect_stdout(stdout):
                    print_service(service, json)
    except KeyboardInterrupt:
        if not spec.detached:
            controller.drain()
        raise


def _check_ray_flags(
    name: str, detach: bool, take_over: bool, ray_address: str | None, shard_cpus: float
) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", name, re.ASCII):
        raise InvalidArgument(f"--name must be up to 63 letters, digits and ._-, not {name!r}")
    if detach and take_over:
        raise InvalidArgument("--take-over keeps this command running, so leave out --detach")
    if (detach or take_over) and ray_address is None:
        flag = "--detach" if detach else "--take-over"
        raise InvalidArgument(f"{flag} needs --ray-address, since a private Ray ends with `serve`")
    if not (0 <= shard_cpus <= 1 or (1 < shard_cpus <= 4096 and shard_cpus.is_integer())):
        raise InvalidArgument(f"--shard-cpus must be from 0 to 1 or whole, not {shard_cpus:g}")
