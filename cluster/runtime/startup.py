"""Joins an existing Ray cluster, or runs a private one that stays on loopback."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from cluster.runtime import janitor
from cluster.runtime.signals import handling_stop_signals, interrupt
from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.cores import usable_cores

# A socket's path may be 107 bytes long, and Ray's and our own parts of it take up to 86.
_LONGEST_TEMP_ROOT = 20

NO_OUTSIDE_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise 127.0.0.1 becomes the LAN address
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it once in a process's life
    "RAY_worker_niceness": "0",
    # Workers started ahead lack the job's environment, so they would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Connects to the Ray at `address`. None starts a private one, and ends it on exit.

    Call it from the main thread. Inside, SIGTERM raises KeyboardInterrupt as SIGINT does, and
    `sys.stdout` is standard error, because Ray prints its notices there.
    """
    with (
        environment(NO_OUTSIDE_CONTACT),
        redirect_stdout(sys.stderr),
        handling_stop_signals(interrupt),
        _private_ray() if address is None else _existing_ray(address),
        handling_stop_signals(interrupt),  # ray.init replaced the SIGTERM handler
    ):
        yield


def address_of_job() -> str | None:
    """The cluster whose Jobs server started this process, if one did."""
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    return os.environ.get("RAY_ADDRESS") if is_job else None


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


@contextmanager
def _existing_ray(address: str) -> Iterator[None]:
    if address in ("", "local"):  # Ray would start a head with its own defaults
        raise InvalidArgument(
            f"--ray-address {address!r} names no cluster; give one such as head:6379, or leave it "
            "out for a private Ray"
        )
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise Unavailable(
            f"cannot join the Ray cluster at {address}: {error}. Check --ray-address; "
            "`build` and `serve` start a private Ray without it"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_ray() -> Iterator[None]:
    with environment(_PRIVATE):
        import ray

        from cluster.runtime.nodes import reread_environment

        reread_environment()
        cleanup = ExitStack()
        try:
            root = tempfile.gettempdir()
            short_root = root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"
            folder, scratch = (
                Path(cleanup.enter_context(tempfile.TemporaryDirectory("", "latefleet-", each)))
                for each in (short_root, root)
            )
            cleanup.enter_context(janitor.watching(folder, scratch))
            cleanup.callback(ray.shutdown)
            _start_head(folder, scratch)
            yield
        finally:
            # An impatient second Ctrl-C must not cut the clean-up short.
            with handling_stop_signals(signal.SIG_IGN):
                cleanup.close()


def _start_head(folder: Path, scratch: Path) -> None:
    import ray

    # A head that finds this file in its home does not ask cloud metadata servers where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    head_environment = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
    # Workers need the model caches and credentials of the real home.
    worker_environment = {"HOME": str(Path.home()), "TMPDIR": str(scratch)}
    try:
        with environment(head_environment | janitor.marked_environment(folder)):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=usable_cores(),  # Ray's own count ignores this process's CPU affinity
                resources={"TPU": 0},  # counting TPUs asks a metadata server too
                runtime_env={"env_vars": worker_environment},
                logging_level=logging.ERROR,
                _temp_dir=str(folder),
            )
    except SystemExit:  # from the SIGTERM handler that ray.init installs
        raise KeyboardInterrupt from None
