"""Generates latefleet/v1 from protos/. With --check, only says whether it is up to date.

The stubs refuse runtimes older than their generator, so raise the lower bounds of grpcio and
protobuf in pyproject.toml whenever grpcio-tools is upgraded. `make test-lowest` fails until then.
"""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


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
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True)
    for untyped in (out / "latefleet" / "v1").glob("*_pb2_grpc.py"):
        untyped.write_text("# mypy: ignore-errors\n" + untyped.read_text())


def stale_stubs() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        fresh = {path.relative_to(folder): path for path in Path(folder).rglob("*_pb2*")}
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
