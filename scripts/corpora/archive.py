"""Gets files from Debian's archive with apt, without installing anything."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

_SOURCE = "deb http://deb.debian.org/debian bookworm main"
_STANZA = re.compile(r"^Package: (.+)\n.+\nDescription-en: (.+)\n((?: .*\n)*)", re.MULTILINE)


def unpacked(package: str, cache: Path) -> Path:
    """The package's /usr/share."""
    folder = cache / package
    if not (folder / "files").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "-q", "download", package], cwd=folder, check=True)
        deb = max(folder.glob("*.deb"), key=lambda path: path.stat().st_mtime)
        subprocess.run(["dpkg-deb", "--extract", deb, folder / "partial"], check=True)
        (folder / "partial").rename(folder / "files")
    return folder / "files/usr/share"


def version(package: str, cache: Path) -> str:
    deb = max((cache / package).glob("*.deb"), key=lambda path: path.stat().st_mtime)
    return subprocess.check_output(["dpkg-deb", "--field", deb, "Version"], text=True).strip()


def descriptions(cache: Path) -> Iterator[tuple[str, str, str]]:
    """Each package's name, synopsis and long description. apt keeps its lists in `cache`."""
    lists = (cache / "lists").resolve()
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    (sources := lists.parent / "sources.list").write_text(f"{_SOURCE}\n")
    settings = {
        "Dir::State::Lists": lists,
        "Dir::Etc::SourceList": sources,
        "Dir::Etc::SourceParts": "-",
        "Dir::Cache": lists.parent,
        "Acquire::Languages": "en",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    subprocess.run(["apt-get", "-q", *options, "update", "--error-on=any"], check=True)
    [path] = lists.glob("*Translation-en*")
    text = subprocess.check_output(["/usr/lib/apt/apt-helper", "cat-file", path]).decode()
    for name, synopsis, body in _STANZA.findall(text):
        lines = ("" if line == " ." else line[1:] for line in body.split("\n"))
        yield name, synopsis, "\n".join(lines).strip()
