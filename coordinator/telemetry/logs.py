"""Events, as one JSON object a line. None holds a query, a document or a token."""

import json
import sys
from collections import deque
from datetime import UTC, datetime
from typing import Any

_MOST_HELD = 20_000


class Log:
    def __init__(self, hold: bool = False) -> None:
        """Lines go to standard error, or with `hold` wait for `take`."""
        self._held: deque[str] | None = deque(maxlen=_MOST_HELD) if hold else None

    def write(self, level: str, event: str, **fields: Any) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.relay(json.dumps({"time": time, "level": level, "event": event, **fields}))

    def relay(self, line: str) -> None:
        if self._held is None:
            sys.stderr.write(f"{line}\n")
        else:
            self._held.append(line)

    def take(self) -> tuple[str, ...]:
        held = self._held or deque()
        return tuple(held.popleft() for _ in range(len(held)))
