"""Generates latefleet/v1 from protos/, and the types of the search options' keywords.

With --check, it only says whether those files are up to date.

protoc makes stubs refuse any runtime older than itself, though they use nothing new. A client must
load beside whatever protobuf its service has, so those checks are cut out. `make test-client` runs
the stubs on the oldest and the newest runtimes instead.
"""

import argparse
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

from latefleet.api.specs import OPTIONS

ROOT = Path(__file__).resolve().parents[1]
KEYWORDS = '''"""Keyword types of the search options, written by scripts/generate_stubs.py."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict


class RerankOptions(TypedDict, total=False):
{}

class SearchOptions(RerankOptions, total=False):
{}'''
VERSION_CHECK = re.compile(
    r"^from google.protobuf import runtime_version .*?\n"
    r"|^_runtime_version\..*?^\)\n"
    r"|^import warnings\n"
    r"|^GRPC_GENERATED_VERSION .*?^    \)\n",
    re.MULTILINE | re.DOTALL,
)


def generate(out: Path) -> None:
    plugins = Path(sysconfig.get_path("scripts"))
    sources = sorted((ROOT / "protos").rglob("*.proto"))
    options = [
        f"--proto_path={ROOT / 'protos'}",
        f"--plugin={plugins / 'protoc-gen-mypy'}",
        f"--python_out={out}",
        f"--grpc_python_out={out}",
        f"--mypy_out=quiet:{out}",
    ]
    with tempfile.NamedTemporaryFile() as descriptors:
        options += [f"--descriptor_set_out={descriptors.name}", "--include_source_info"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True)
        comments = read_comments(FileDescriptorSet.FromString(descriptors.read()))
    stubs = out / "latefleet" / "v1"
    for stub in stubs.glob("*_pb2*.py"):
        stub.write_text(VERSION_CHECK.sub("", stub.read_text()))
    for untyped in stubs.glob("*_pb2_grpc.py"):
        untyped.write_text("# mypy: ignore-errors\n" + untyped.read_text())
    (stubs / "comments.json").write_text(json.dumps(comments, indent=1) + "\n")
    (stubs / "keywords.py").write_text(KEYWORDS.format(keywords(True), keywords(False)))


def read_comments(descriptors: FileDescriptorSet) -> dict[str, str]:
    """Returns the protos' comments by full name, for OpenAPI. The stubs' descriptors have none."""
    comments = {}
    for file in descriptors.file:
        for location in file.source_code_info.location:
            if not location.leading_comments:
                continue
            # A path alternates a field's number with an index into that repeated field.
            element, name = file, file.package
            for number, index in zip(location.path[::2], location.path[1::2], strict=True):
                element = getattr(element, element.DESCRIPTOR.fields_by_number[number].name)[index]
                name += f".{element.name}"
            comments[name] = " ".join(location.leading_comments.split())
    return comments


def keywords(rerank: bool) -> str:
    return "".join(
        f"    {name}: {option.accepts or getattr(kind, '__name__', kind)}\n"
        for name, (kind, option) in OPTIONS.items()
        if option.rerank == rerank
    )


def stale_stubs() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        fresh = {path.relative_to(folder): path for path in Path(folder).rglob("*.*")}
        return [
            str(name)
            for name, path in sorted(fresh.items())
            if not (ROOT / name).exists() or (ROOT / name).read_bytes() != path.read_bytes()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        generate(ROOT)
    elif stale := stale_stubs():
        sys.exit(f"out of date: {', '.join(stale)}; run scripts/generate_stubs.py")


if __name__ == "__main__":
    main()
