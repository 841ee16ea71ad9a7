"""Tells the log, the metrics and the spans how each call ended."""

import os
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from time import perf_counter
from typing import TYPE_CHECKING

from coordinator.search.answer import Answer
from coordinator.search.call import Call
from coordinator.telemetry.logs import Log
from latefleet.api.errors import LatefleetError
from latefleet.api.traces import COLUMN, whole_trace
from latefleet.wire.transport import code_of

if TYPE_CHECKING:
    from coordinator.telemetry.metrics import Metrics
    from coordinator.telemetry.spans import Spans

HEAVY_VECTORS = 2_000_000
_OUR_FAULTS = ("INTERNAL", "DATA_LOSS", "UNAVAILABLE")


class Observer:
    def __init__(self, log: Log, log_requests: bool, metrics: "Metrics | None") -> None:
        self._log, self._log_requests, self._metrics = log, log_requests, metrics
        self._spans = _configured_spans()

    def refused(self, method: str, error: LatefleetError) -> None:
        code = code_of(error).name
        if self._metrics:
            self._metrics.count(method, code)
        if self._log_requests:
            self._log.write("info", "refused", method=method, code=code)

    def ended(
        self,
        method: str,
        request_id: str,
        metadata: Mapping[str, str],
        call: Call,
        answers: Sequence[Answer],
        error: Exception | None = None,
    ) -> None:
        assert call.arrived is not None
        code = "OK" if error is None else code_of(error).name
        about = {"request_id": request_id, "code": code}
        ms = round((perf_counter() - call.arrived) * 1e3, 3)
        if code in _OUR_FAULTS:  # a caller's own mistakes may quote its text
            is_bug = not isinstance(error, LatefleetError)
            cause = "".join(traceback.format_exception(error)) if is_bug else str(error)
            self._log.write("error", "request", method=method, **about, ms=ms, error=cause)
        elif self._log_requests:
            self._log.write("info", "request", method=method, **about, ms=ms)
        for answer in answers:
            if answer.traces[0, COLUMN["vectors_rescored"]] > HEAVY_VECTORS:
                trace = asdict(whole_trace(answer.traces))
                self._log.write("warning", "heavy_query", **about, trace=trace)
            if self._metrics:
                self._metrics.observe(answer)
        if self._metrics:
            self._metrics.count(method, code)
        if self._spans:
            self._spans.record(method, metadata, call.arrived, about, answers)

    def close(self) -> None:
        if self._spans:
            self._spans.close()


def _configured_spans() -> "Spans | None":
    def setting(name: str) -> str | None:
        general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general

    if not setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    from coordinator.telemetry.spans import Spans

    return Spans(setting("PROTOCOL") or "http/protobuf")
