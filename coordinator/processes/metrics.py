"""The metrics of all of a coordinator's processes, at one address."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


def as_lists(collector: Collector) -> list[Any]:
    """A process's metrics, in a form that JSON can carry."""
    return [
        [each.name, each.documentation, each.type, [sample[:3] for sample in each.samples]]
        for each in collector.collect()
    ]


class CombinedMetrics(Collector):
    """Each series gets the label `process`. A sum would fall whenever a process is replaced."""

    def __init__(self, gather: Callable[[], dict[int, Any]], processes: int) -> None:
        self._gather, self._processes = gather, processes

    def collect(self) -> Iterator[Metric]:
        gathered = self._gather()
        up = GaugeMetricFamily("lir_process_up", "1 if it answered", labels=["process"])
        for number in range(self._processes):
            up.add_metric([str(number)], number in gathered)
        yield up
        families: dict[str, Metric] = {}
        for number, metrics in gathered.items():
            for name, about, kind, samples in metrics:
                family = families.setdefault(name, Metric(name, about, kind))
                for series, labels, value in samples:
                    family.add_sample(series, labels | {"process": str(number)}, value)
        yield from families.values()
