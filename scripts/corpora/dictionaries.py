"""The entries of dictionaries in dictd's format."""

import base64
import gzip
import re
from collections.abc import Iterator
from pathlib import Path

from .archive import unpacked


def entries(name: str, cache: Path) -> Iterator[str]:
    """Each entry of the package dict-NAME once, without the marks around its links."""
    folder = unpacked(f"dict-{name}", cache) / "dictd"
    content = gzip.decompress((folder / f"{name}.dict.dz").read_bytes())
    rows = (line.split("\t") for line in (folder / f"{name}.index").read_text("utf-8").splitlines())
    # Headwords that start with 00 describe the dictionary itself.
    places = {(_number(row[1]), _number(row[2])) for row in rows if not row[0].startswith("00")}
    for start, length in sorted(places):
        text = content[start : start + length].decode(errors="replace")
        yield re.sub(r"(?m)^ +|[{}]|\[1913 Webster\]", "", text).strip()


def _number(digits: str) -> int:
    return int.from_bytes(base64.b64decode(digits.rjust(8, "A")))
