"""`latefleet jobs`: the builds that were submitted to a Ray cluster."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.cli import options
from cluster.cli.indexing.build_report import print_report
from cluster.cli.messages import interruptible
from cluster.cli.terminal import print_json, print_note, print_table

if TYPE_CHECKING:
    from cluster.build.submission import BuildJob, Jobs

jobs = typer.Typer(help="List, follow and stop submitted builds.", no_args_is_help=True)
Url = Annotated[str, typer.Argument(help="Ray's Jobs server.", metavar="JOBS_URL")]
Name = Annotated[str, typer.Argument(help="As `jobs list` shows it.", metavar="JOB")]


@jobs.command("list")
def list_jobs(url: Url, json: options.Json = False) -> None:
    """Show every build that the cluster remembers, oldest first."""
    builds = _connect(url).builds()
    if json:
        print_json({"jobs": list(map(asdict, builds))})
    else:
        print_table([("job", "state", "index"), *((j.job, j.state, j.index) for j in builds)])


@jobs.command()
def follow(url: Url, job: Name, json: options.Json = False) -> None:
    """Show a build's progress, and at its end its report."""
    server = _connect(url)
    _follow(server, url, server.find(job).job, json)


@jobs.command()
def stop(url: Url, job: Name, json: options.Json = False) -> None:
    """End a build. Submitted again, it resumes."""
    _print_job(_connect(url).stop(job), json)


def submit_build(url: str, arguments: Sequence[str], index: str, detach: bool, json: bool) -> None:
    server = _connect(url)
    job, is_new = server.submit(["build", "--json", *arguments], index)
    print_note(f"Submitted job {job.job}" if is_new else f"Job {job.job} is already building it")
    if detach:
        _print_job(job, json)
    else:
        _follow(server, url, job.job, json)


def _follow(server: "Jobs", url: str, job: str, json: bool) -> None:
    where = shlex.join([url, job])
    note = f"detached, and the build goes on: latefleet jobs follow (or stop) {where}"
    with interruptible(note):
        report, error = server.follow(job, print_note)
    if report:
        print_report(report, json)
    if error:
        raise error


def _print_job(job: "BuildJob", json: bool) -> None:
    print_json(asdict(job)) if json else print_table([(job.job, job.state)])


def _connect(url: str) -> "Jobs":
    from cluster.build.submission import Jobs

    return Jobs(url)
