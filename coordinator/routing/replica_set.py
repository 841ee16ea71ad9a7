"""The replicas of one shard: which one gets a request, and when a request is hedged."""

from collections.abc import Container
from random import random
from time import perf_counter

from coordinator.routing.replica import Replica

_HEDGE_DELAY_SECONDS = (0.02, 0.5)  # the least and the most
_HEDGE_DELAY_FACTOR = 4  # times the usual time of a reply
# Hedges that turn out unnecessary are capped at 5% of traffic, or they would deepen an overload.
_BUDGET_PER_REQUEST, _MOST_BUDGET = 0.05, 10.0


class ReplicaSet:
    """Threads share it without a lock: a lost update only nudges an average."""

    def __init__(self) -> None:
        self.replicas: tuple[Replica, ...] = ()
        self.hedge_budget = _MOST_BUDGET
        self._usual_seconds = 0.0

    @property
    def hedge_delay(self) -> float:
        least, most = _HEDGE_DELAY_SECONDS
        return min(max(least, _HEDGE_DELAY_FACTOR * self._usual_seconds), most)

    def choose(self, tried: Container[Replica]) -> Replica | None:
        left = [replica for replica in self.replicas if replica.ready and replica not in tried]
        if len(left) < 2:
            return left[0] if left else None
        now = perf_counter()
        return min(left, key=lambda replica: (replica.load(now), random()))

    def note_reply(self, seconds: float, hedge_won: bool) -> None:
        self._usual_seconds += 0.05 * (seconds - self._usual_seconds)
        self.hedge_budget = min(self.hedge_budget + _BUDGET_PER_REQUEST + hedge_won, _MOST_BUDGET)

    def describe_loss(self, shard: int, reason: str) -> str:
        statuses = [replica.status for replica in self.replicas]
        down = [each.status.last_error for each in self.replicas if not each.ready]
        where = ", ".join(f"pid {status.pid} on {status.node}" for status in statuses)
        return (
            f"shard {shard} ({where or 'being replaced'}) is unavailable: "
            f"{next(filter(None, down), reason)}. Retry shortly, or set allow_partial; "
            "`latefleet status` shows when it is back"
        )
