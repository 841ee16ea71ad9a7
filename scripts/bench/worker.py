"""The child process of `Runner.call`. It also runs in the peers' environment, without latefleet."""

import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    request = json.load(sys.stdin)
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    module, _, name = request["function"].partition(":")
    function = getattr(importlib.import_module(f".{module}", __package__), name)
    Path(request["result"]).write_text(json.dumps(function(**request["arguments"])))
