"""Submits builds to Ray's Jobs API. A job is named by a hash of its index, and a counter."""

import asyncio
import json
import logging
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from cluster.runtime.nodes import jobs_client
from cluster.runtime.startup import NO_OUTSIDE_CONTACT, environment
from latefleet.api.errors import InvalidArgument, LatefleetError, Unauthenticated, Unavailable
from latefleet.storage.checksums import new_hash

_PREFIX = "latefleet-build-"
_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.2
_COLOUR = re.compile("\x1b\\[[0-9;]*m")  # in Ray's own notices


@dataclass(frozen=True, slots=True)
class BuildJob:
    job: str
    state: str  # pending, running, succeeded, failed or stopped
    index: str
    command: str


class Jobs:
    def __init__(self, url: str) -> None:
        if not re.match(r"https?://[^/]", url):
            raise InvalidArgument(
                f"{url!r} is not the URL of a Ray Jobs server; give one such as http://head:8265"
            )
        self._url = url
        logging.getLogger(JobSubmissionClient.__module__).setLevel(logging.WARNING)
        # Ray would let either variable override the URL.
        unset = dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"), "")
        with self._explaining(), environment(NO_OUTSIDE_CONTACT | unset):
            self._client = jobs_client(url, _TIMEOUT_SECONDS)

    def builds(self) -> list[BuildJob]:
        """Oldest first."""
        with self._explaining():
            jobs = sorted(self._client.list_jobs(), key=lambda job: job.start_time or 0)
        return [_described(job) for job in jobs if (job.submission_id or "").startswith(_PREFIX)]

    def find(self, name: str) -> BuildJob:
        for job in self.builds():
            if job.job == name:
                return job
        raise InvalidArgument(
            f"{self._url} has no build {name!r}; `latefleet jobs list` names them"
        )

    def submit(self, arguments: Sequence[str], index: str) -> tuple[BuildJob, bool]:
        """The job that runs `latefleet` with these arguments, and whether this call started it."""
        command = shlex.join(["latefleet", *arguments])
        stem = f"{_PREFIX}{new_hash(index.encode(errors='replace')).hexdigest()[:12]}-"
        same_index = (job for job in self.builds() if job.job.startswith(stem))
        earlier = {int(job.job.removeprefix(stem)): job for job in same_index}
        last = max(earlier, default=0)
        if last and earlier[last].state in ("pending", "running"):
            job, is_new = earlier[last], False
        else:
            name, is_new = f"{stem}{last + 1}", True
            with self._explaining():
                try:
                    self._client.submit_job(
                        entrypoint=command, submission_id=name, metadata={"index": index}
                    )
                except RuntimeError as error:  # of two simultaneous submissions, Ray accepts one
                    if "already exists" not in str(error):
                        raise
                    is_new = False
            job = self.find(name)
        if job.command != command:
            raise InvalidArgument(
                f"job {job.job} is building {index} as `{job.command}`; wait for it, or end it "
                f"with `latefleet jobs stop {self._url} {job.job}`"
            )
        return job, is_new

    def follow(
        self, name: str, note: Callable[[str], None]
    ) -> tuple[dict[str, Any], LatefleetError | None]:
        """Sends a job's log to `note`, from its start. Returns its report and any error."""
        report: dict[str, Any] = {}
        errors: list[str] = []

        def take(line: str, note: Callable[[str], None]) -> None:
            if line.startswith("error: "):
                errors.append(line.removeprefix("error: "))
            elif (found := _report_in(line)) is None:
                note(_COLOUR.sub("", line))
            else:
                report.update(found)

        async def tail() -> None:
            rest = ""
            async for text in self._client.tail_job_logs(name):
                *lines, rest = (rest + text).split("\n")
                for line in lines:
                    take(line, note)

        with self._explaining(f"job {name} goes on without this command; "):
            asyncio.run(tail())
            # Ray's stream ends quietly at a line of 4 MiB, such as a report of many bad rows.
            while not (ended := self._client.get_job_info(name)).status.is_terminal():
                time.sleep(_POLL_SECONDS)
            if not report and not errors and ended.status != "STOPPED":
                for line in self._client.get_job_logs(name).split("\n"):
                    take(line, lambda line: None)
        if ended.status == "SUCCEEDED":
            return report, None
        cause = errors[-1] if errors else (ended.message or "").partition("\n")[0]
        if ended.status == "STOPPED":
            cause = "submit the same command again to resume"
        return report, LatefleetError(f"job {name} {ended.status.lower()}: {cause}")

    def stop(self, name: str) -> BuildJob:
        """Returns once the job has ended, so that its index is free."""
        self.find(name)
        with self._explaining():
            self._client.stop_job(name)
        self.follow(name, lambda line: None)
        return self.find(name)

    @contextmanager
    def _explaining(self, outcome: str = "") -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise Unauthenticated(
                f"the Jobs server at {self._url} needs a matching token; set RAY_AUTH_TOKEN to the "
                "cluster's or, if it has none, RAY_AUTH_MODE=disabled"
            ) from None
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise Unavailable(
                f"the Jobs server at {self._url} did not answer as one ({cause}); {outcome}check "
                "the URL, whose port is usually 8265"
            ) from None


def _described(job: JobDetails) -> BuildJob:
    index = (job.metadata or {}).get("index", "")
    return BuildJob(str(job.submission_id), job.status.lower(), index, job.entrypoint)


def _report_in(line: str) -> dict[str, Any] | None:
    """The JSON report, if this line is it. A job's log mixes standard output and error."""
    with suppress(ValueError):
        if line.startswith(('{"index": ', '{"documents": ')):
            return dict(json.loads(line))
    return None
