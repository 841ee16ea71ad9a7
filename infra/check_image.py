"""Runs the Dockerfile's steps in a clean Debian root without Docker, and then the demo there.

    debootstrap --variant=minbase bookworm ROOT
    python infra/check_image.py ROOT

Needs root, and `unshare`. The demo runs as the image's user, with the image's environment.
"""

import argparse
import shlex
import shutil
import subprocess
from pathlib import Path
from string import Template

REPOSITORY = Path(__file__).resolve().parents[1]
_MOUNT = 'mount --rbind /dev "$0/dev"; mount -t proc proc "$0/proc"; mount --rbind /sys "$0/sys"'


class Image:
    def __init__(self, root: Path, given: dict[str, str]) -> None:
        self._root, self._given = root, given
        self._environment = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root"}
        self._folder, self._user = "/", "0"

    def apply(self, instruction: str, rest: str) -> None:
        match instruction:
            case "ARG" | "ENV":
                for name, _, value in (each.partition("=") for each in shlex.split(rest)):
                    self._environment[name] = Template(value).substitute(self._environment)
            case "WORKDIR":
                self._folder = rest
                self._inside(".").mkdir(exist_ok=True)
            case "USER":
                self._user = rest
                users = [u.split(":") for u in self._inside("/etc/passwd").read_text().splitlines()]
                self._environment["HOME"] = next(each[5] for each in users if each[2] == rest)
            case "COPY":
                *sources, target = rest.split()
                for source in sources:
                    self.copy(source, target)
            case "RUN":
                self.run(rest)
            case _:
                assert instruction in ("FROM", "CMD"), f"{instruction} is not supported"

    def copy(self, source: str, target: str) -> None:
        if (REPOSITORY / source).is_dir():
            shutil.copytree(REPOSITORY / source, self._inside(target), dirs_exist_ok=True)
        else:
            shutil.copy(REPOSITORY / source, self._inside(target))

    def run(self, command: str) -> None:
        print(f"+ {command}", flush=True)
        variables = [f"{n}={v}" for n, v in (self._environment | self._given).items()]
        namespaces = ["unshare", "--mount", "--pid", "--kill-child"]
        mounted = ["sh", "-ec", f'{_MOUNT}; exec "$@"', self._root]
        chroot = ["chroot", f"--userspec={self._user}:{self._user}", self._root]
        shell = ["env", "-i", "-C", self._folder, *variables, "sh", "-c", command]
        subprocess.run([*namespaces, *mounted, *chroot, *shell], check=True)

    def _inside(self, path: str) -> Path:
        return self._root / Path(self._folder, path).relative_to("/")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("root", type=Path)
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME=VALUE", help="build arguments, or variables"
    )
    options = parser.parse_args()
    image = Image(options.root.resolve(), dict(each.split("=", 1) for each in options.set))
    for line in (REPOSITORY / "infra/Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            image.apply(*line.split(" ", 1))
    image.copy("examples", "/examples")
    image.run("python /examples/demo.py")


if __name__ == "__main__":
    main()
