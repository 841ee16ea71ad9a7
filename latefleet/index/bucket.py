"""An index in object storage, with a cache on each node for the files that are mapped."""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from urllib.parse import quote

import obstore.store
import platformdirs
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from latefleet.index.checksums import new_hash
from latefleet.index.durable import replacing
from latefleet.index.store import Entry

INSTANCE_VARIABLE = "LATEFLEET_INSTANCE_CREDENTIALS"
# With no whole set of these, obstore would ask the cloud's metadata address for credentials.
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


@dataclass(frozen=True)
class Bucket:
    location: str
    is_local: ClassVar[bool] = False

    @property
    def folder(self) -> Path:
        name = new_hash(f"{_endpoint()} {self.location}".encode()).hexdigest()
        return platformdirs.user_cache_path("latefleet") / "objects" / name

    def list(self, prefix: str = "") -> dict[str, Entry]:
        with self.client(prefix) as client:
            return {
                each["path"]: Entry(each["size"], each["last_modified"].timestamp())
                for each in client.list(prefix.rstrip("/") or None).collect()
                if each["path"] != prefix.rstrip("/")  # the object that a console makes as a folder
            }

    def keys(self, prefix: str, after: str = "") -> Sequence[str]:
        with self.client(prefix) as client:
            found = (each["path"] for each in client.list(prefix, offset=after or None).collect())
            return sorted(key for key in found if key.rpartition("/")[0] == prefix)

    def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError), self.client(key) as client:
            return bool(client.head(key))
        return False

    def read(self, key: str, limit: int | None = None) -> bytes:
        with self.client(key) as client:
            return bytes(client.get(key, options={"range": (0, limit)} if limit else {}).bytes())

    def write(self, key: str, content: bytes) -> None:
        with self.client(key) as client:
            client.put(key, content)

    def create(self, key: str, content: bytes) -> bool:
        with self.client(key) as client:
            try:
                client.put(key, content, mode="create")
            except (AlreadyExistsError, PreconditionError):
                # It may be our own request, sent again after its answer was lost.
                return self.exists(key) and self.read(key) == content
        return True

    def put(self, key: str, source: Path) -> None:
        with self.client(key) as client:
            client.put(key, source)

    def fetch(self, key: str) -> Path:
        path = self.folder / key
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.client(key) as client, replacing(path) as file:
            file.writelines(client.get(key))
        return path

    def delete(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        try:
            with self.client("") as client:
                if keys:
                    client.delete(keys)
        except FileNotFoundError:  # S3 passes over an absent key, but the others stop at it
            for key in keys:
                with suppress(FileNotFoundError), self.client(key) as client:
                    client.delete(key)
        for key in keys:
            (self.folder / key).unlink(missing_ok=True)

    def delete_tree(self, prefix: str) -> None:
        self.delete(self.list(prefix))

    @contextmanager
    def client(self, key: str) -> Iterator[Any]:
        """obstore's, whose failures become OSErrors that name `key`."""
        scheme, url = self.location.partition(":")[0], f"{self.location}/{key}"
        sets = _CREDENTIALS[scheme]
        is_signed = os.environ.get(INSTANCE_VARIABLE) == "1" or any(
            all(map(os.environ.get, names)) for names in sets
        )
        try:
            yield _connect(self.location, _endpoint(), is_signed)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "no such object or bucket", url) from None
        except BaseError as error:
            cause = str(error).partition("\n")[0]
            if not is_signed:
                begun = next((names for names in sets if os.environ.get(names[0])), sets[0])
                wanted = " and ".join(begun)
                cause += f" (no credentials were sent; set {wanted}, or {INSTANCE_VARIABLE}=1)"
            raise OSError(errno.EIO, cause, url) from None


def _endpoint() -> str:
    return next(filter(None, map(os.environ.get, _ENDPOINTS)), "")


@cache
def _connect(url: str, endpoint: str, is_signed: bool) -> Any:
    options: Any = {
        "client_options": {
            "allow_http": endpoint.startswith("http://"),
            "timeout": timedelta(minutes=30),  # of a whole request, which may be a gigabyte
            "read_timeout": timedelta(seconds=60),
        },
        "retry_config": {"max_retries": 6, "retry_timeout": timedelta(minutes=3)},
    }
    if not is_signed:
        options["skip_signature"] = True
        if url.startswith("gs:"):  # whose writes fetch a token all the same
            options["credential_provider"] = _no_credentials
    return obstore.store.from_url(quote(url, safe=":/@"), **options)


def _no_credentials() -> NoReturn:
    raise PermissionError("writing needs credentials")
