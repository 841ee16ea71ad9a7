"""Runs the `latefleet` command in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-c", "from cluster.cli import main; main()"]
TWO_CORES = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}  # so that a coordinator is one process


def latefleet(*arguments, **environment) -> subprocess.CompletedProcess:
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=120
    )


class Serve:
    """`latefleet serve`, in a session and a temporary folder that nothing else uses."""

    def __init__(self, index, *arguments, wrapper=(), listen="127.0.0.1:0"):
        self._temp = tempfile.TemporaryDirectory(dir="/tmp")  # short enough for Ray's sockets
        self.temp = Path(self._temp.name)
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._wrapped = bool(wrapper)
        self.process = subprocess.Popen(
            [*wrapper, *COMMAND, "serve", str(index), "--json", "--listen", listen, *arguments],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=TWO_CORES | os.environ | {"TMPDIR": str(self.temp)},
            start_new_session=True,
        )

    def address(self) -> str:
        """Waits for the next line that says the server is ready."""
        line = self.process.stdout.readline()
        assert line.startswith("{"), line + self.log()
        return json.loads(line)["address"]

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def processes(self) -> list[psutil.Process]:
        """Every live process that it started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def named(self, title: str) -> list[psutil.Process]:
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if title in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def stop(self, number: signal.Signals) -> int:
        command = psutil.Process(self.process.pid)
        (command.children()[0] if self._wrapped else command).send_signal(number)
        return self.process.wait(60)

    def leftovers(self) -> list:
        return [*self.processes(), *self.temp.iterdir()]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()
        self._log.close()
        self._temp.cleanup()
