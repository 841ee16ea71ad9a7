"""An index in object storage, with a cache on each node for the files that are mapped."""

import errno
import logging
import os
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from operator import methodcaller
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar
from urllib.parse import quote

import obstore.store
import platformdirs
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.storage.checksums import new_hash
from latefleet.storage.durable import replacing
from latefleet.storage.store import KeyInfo

INSTANCE_VARIABLE = "LATEFLEET_INSTANCE_CREDENTIALS"
# Unless one of these sets is complete, obstore would ask the cloud's metadata service.
_CREDENTIALS = {
    "s3": (
        ("AWS_ACCESS_KEY_ID",),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ),
    "gs": (("GOOGLE_APPLICATION_CREDENTIALS",), ("GOOGLE_SERVICE_ACCOUNT",)),
    "az": (
        ("AZURE_STORAGE_ACCOUNT_KEY",),
        ("AZURE_STORAGE_SAS_KEY",),
        ("AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_ID", "AZURE_TENANT_ID"),
    ),
}
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")

# Shorter than leases.GRACE_SECONDS, so clean-up cannot free the number of a retried commit.
RETRY_SECONDS = 100.0
_MAX_BACKOFF = 2.0
_FAIL_FAST_TIMEOUT = timedelta(seconds=4)
# obstore reports an HTTP status only in its message. S3 forgets a completed upload, so it answers
# NoSuchUpload when a completion is resent after a lost response.
_STATUS = re.compile(r"status code: (\d{3})")
_TRANSIENT = re.compile(r"status code: (408|409|429|50[0234])|\b(RequestTimeout|NoSuchUpload)\b")
_CONNECTION_ERROR = re.compile(r"HTTP error|returned error response")

Answer = TypeVar("Answer")

_log = logging.getLogger(__name__)
_reached: set[tuple[str, str]] = set()  # the endpoints and buckets that this process has reached
_conditional: set[tuple[str, str]] = set()  # those known to support conditional writes


class StorageFault(OSError, Unavailable):
    """Both an OSError, like any store's failure, and Unavailable, for callers that expect that."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


@dataclass(frozen=True)
class Bucket:
    location: str
    fail_fast: bool = field(default=False, compare=False)  # no retries, and a short timeout
    is_local: ClassVar[bool] = False

    @property
    def folder(self) -> Path:
        name = new_hash(f"{_endpoint()} {self.location}".encode()).hexdigest()
        return platformdirs.user_cache_path("latefleet") / "objects" / name

    @property
    def _server(self) -> tuple[str, str]:
        return _endpoint(), "/".join(self.location.split("/")[:3])

    def list(self, prefix: str = "") -> dict[str, KeyInfo]:
        found = self.ask(prefix, lambda client: client.list(prefix.rstrip("/") or None).collect())
        return {
            each["path"]: KeyInfo(each["size"], each["last_modified"].timestamp())
            for each in found
            if each["path"] != prefix.rstrip("/")  # the object that a console makes as a folder
        }

    def keys(self, prefix: str, after: str = "") -> Sequence[str]:
        found = self.ask(prefix, lambda client: client.list(prefix, offset=after or None).collect())
        return sorted(each["path"] for each in found if each["path"].rpartition("/")[0] == prefix)

    def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.ask(key, lambda client: client.head(key)))
        return False

    def read(self, key: str, limit: int | None = None, start: int = 0) -> bytes:
        options = {"range": (start, start + limit)} if limit else {}
        try:
            content = self.ask(key, lambda client: client.get(key, options=options).bytes())
        except StorageFault as fault:
            if "status code: 416" in str(fault):  # the object ends before `start`
                return b""
            raise
        return bytes(content)[:limit]

    def write(self, key: str, content: bytes) -> None:
        self.ask(key, lambda client: client.put(key, content))

    def create(self, key: str, content: bytes) -> bool:
        since = time.monotonic()
        if self._server not in _conditional:
            self._check_conditional_writes(since)
            _conditional.add(self._server)
        return self._create(key, content, since)

    def _check_conditional_writes(self, since: float) -> None:
        key = f".latefleet-trial-{uuid.uuid4().hex}"
        self._create(key, b"first", since)
        try:
            if self._create(key, b"second", since):
                raise InvalidArgument(
                    f"the store of {self.location} ignores conditional writes, so one write could "
                    "undo another; upgrade it, or keep the index elsewhere"
                )
        finally:
            with suppress(OSError):
                self.ask(key, methodcaller("delete", key), since)

    def _create(self, key: str, content: bytes, since: float) -> bool:
        def attempt(client: Any) -> bool:
            try:
                client.put(key, content, mode="create")
            except (AlreadyExistsError, PreconditionError) as refusal:
                # It may be our own request, sent again after its answer was lost.
                with suppress(FileNotFoundError):
                    return self.read(key) == content
                if "status code: 409" in str(refusal):  # another write is unfinished; retry
                    raise
                return False
            return True

        return self.ask(key, attempt, since)

    def put(self, key: str, source: Path) -> None:
        self.ask(key, lambda client: client.put(key, source))

    def fetch(self, key: str) -> Path:
        def download(client: Any) -> None:
            with replacing(path) as file:
                file.writelines(client.get(key))

        path = self.folder / key
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.ask(key, download)
        return path

    def delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        try:
            if keys:
                self.ask("", methodcaller("delete", keys))
        except FileNotFoundError:  # S3 ignores a missing key, but the other stores stop at it
            for key in keys:
                with suppress(FileNotFoundError):
                    self.ask(key, methodcaller("delete", key))
        for key in keys:
            (self.folder / key).unlink(missing_ok=True)

    def delete_tree(self, prefix: str) -> None:
        self.delete(self.list(prefix))

    def ask(self, key: str, request: Callable[[Any], Answer], since: float | None = None) -> Answer:
        """Calls `request` with obstore's client, and retries transient failures.

        RETRY_SECONDS count from `since`, or from the first failure. obstore's own retries are kept
        brief, because they defer Ctrl-C and wait as long for a mistyped address as for an outage.
        """
        server, pause = self._server, 0.0
        while True:
            with self._client(key) as client:
                try:
                    answer = request(client)
                except (BaseError, FileNotFoundError) as error:
                    cause, now = _cause(error), time.monotonic()
                    if _STATUS.search(cause):
                        _reached.add(server)
                    is_transient = _TRANSIENT.search(cause) or (
                        server in _reached and _CONNECTION_ERROR.search(cause)
                    )
                    since = since or now
                    if self.fail_fast or not is_transient or now - since > RETRY_SECONDS:
                        raise
                else:
                    _reached.add(server)
                    return answer
            if not pause:
                _log.warning("trying %s/%s again: %s", self.location, key, cause)
            pause = min(2 * pause or 0.1, _MAX_BACKOFF)
            time.sleep(random.uniform(0, pause))

    @contextmanager
    def _client(self, key: str) -> Iterator[Any]:
        """Yields obstore's client, and turns its failures into OSErrors that name `key`."""
        scheme, url = self.location.partition(":")[0], f"{self.location}/{key}"
        sets = _CREDENTIALS[scheme]
        is_signed = os.environ.get(INSTANCE_VARIABLE) == "1" or any(
            all(map(os.environ.get, names)) for names in sets
        )
        try:
            yield _connect(self.location, _endpoint(), is_signed, self.fail_fast)
        except FileNotFoundError as error:
            cause = f"no such object or bucket{_reason(error)}"
            raise FileNotFoundError(errno.ENOENT, cause, url) from None
        except BaseError as error:
            cause = _cause(error)
            if not is_signed and not _TRANSIENT.search(cause):
                begun = next((names for names in sets if os.environ.get(names[0])), sets[0])
                wanted = " and ".join(begun)
                cause += f" (no credentials were sent; set {wanted}, or {INSTANCE_VARIABLE}=1)"
            raise StorageFault(errno.EIO, cause, url) from None


def _cause(error: Exception) -> str:
    return re.split(r"[<\n]", str(error))[0].rstrip(": ") + _reason(error)


def _reason(error: Exception) -> str:
    """The server's code and message. The rest of its answer may repeat a session's token."""
    found = (re.search(f"<{tag}>([^<\n]+)", str(error)) for tag in ("Code", "Message"))
    return "".join(f": {each[1]}" for each in found if each)


def _endpoint() -> str:
    return next(filter(None, map(os.environ.get, _ENDPOINTS)), "")


@cache
def _connect(url: str, endpoint: str, is_signed: bool, fail_fast: bool) -> Any:
    retries = 0 if fail_fast else 4
    options: Any = {
        "client_options": {
            "allow_http": endpoint.startswith("http://"),
            # This covers a whole request, which may carry a gigabyte.
            "timeout": _FAIL_FAST_TIMEOUT if fail_fast else timedelta(minutes=30),
            "read_timeout": timedelta(seconds=60),
        },
        # These repeat one part of an upload, or resume a download, where `ask` would start again.
        "retry_config": {"max_retries": retries, "retry_timeout": timedelta(seconds=10)},
    }
    if not is_signed:
        options["skip_signature"] = True
        if url.startswith("gs:"):  # obstore would still fetch a token for a GCS write
            options["credential_provider"] = _no_credentials
    elif url.startswith("gs:") and (path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")):
        options["credential_provider"] = _google_credentials(path)
    return obstore.store.from_url(quote(url, safe=":/@"), **options)


def _google_credentials(path: str) -> Any:
    """obstore reads only two of the kinds of file that Google issues, and not federated ones."""
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    try:
        # Given scopes here, it would look the project up over the network.
        credentials, _ = google.auth.load_credentials_from_file(path)
    except (google.auth.exceptions.GoogleAuthError, AttributeError, OSError, ValueError) as error:
        raise InvalidArgument(f"cannot use GOOGLE_APPLICATION_CREDENTIALS: {error}") from None
    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    return GoogleCredentialProvider(
        google.auth.credentials.with_scopes_if_required(credentials, scopes)
    )


def _no_credentials() -> NoReturn:
    raise PermissionError("writing needs credentials")
