"""Opens the store that a path or a URL names."""

import os
import re
from pathlib import Path

from latefleet.api.errors import InvalidArgument
from latefleet.storage.folder import Folder
from latefleet.storage.store import Store


def is_url(location: str | Path) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", str(location)))


def check_url(url: str) -> str:
    """Returns it with no slash at the end. A refusal never repeats what may be a secret."""
    scheme, _, rest = url.partition("://")
    bucket, *folders = rest.rstrip("/").split("/")
    if scheme not in ("s3", "gs", "az"):
        raise InvalidArgument(f"{scheme}://... is not a URL of s3://, gs:// or az:// storage")
    if ":" in bucket or re.search(r"\?[\w-]+=", rest):
        raise InvalidArgument(
            f"write the URL as {scheme}://BUCKET/PATH; credentials and the server's address go in "
            "the environment"
        )
    if not re.fullmatch(r"[\w.@-]+", bucket) or {"", ".", ".."}.intersection(folders):
        raise InvalidArgument(f"{url!r} must be {scheme}://BUCKET/PATH, with no '//', '.' or '..'")
    return url.rstrip("/")


def open_store(location: "str | Path | Store") -> Store:
    if not isinstance(location, str | os.PathLike):
        return location
    if not is_url(location):
        return Folder(Path(location).absolute())
    from latefleet.storage.bucket import Bucket

    return Bucket(check_url(str(location)))
