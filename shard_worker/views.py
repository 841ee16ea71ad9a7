"""One shard at whichever generations its coordinators search.

A view is named by a base, whose segments it maps, and a generation, whose writes it has applied to
them. So writes go on being served from the old segments while those of a compaction load.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic

from latefleet.errors import LatefleetError, Unavailable
from latefleet.index.layout import split
from latefleet.index.leases import Lease
from latefleet.index.reader import Index
from latefleet.index.updates.cleanup import trim_cache
from latefleet.status import ViewKey
from shard_worker.shard import Shard

_KEPT_GENERATIONS = 4
_UNUSED_SECONDS = 5.0
_RETRY_SECONDS = 5.0
_BRIEF_SECONDS = 0.05


class _Base:
    def __init__(self, root: Shard, folded: int) -> None:
        self.root, self.folded = root, folded
        self.shards: dict[int, Shard] = {}  # by generation, oldest made first
        self.advancing = threading.Lock()
        self.used = monotonic()


class Views:
    """Thread-safe."""

    def __init__(
        self,
        index: Index,
        number: int,
        shards: int,
        device: str = "cpu",
        gpu_share: float = 1.0,
        on_load: Callable[[Shard], None] = lambda shard: None,
    ) -> None:
        self.number, self._shards, self._index = number, shards, index
        self._device, self._gpu_share, self._on_load = device, gpu_share, on_load
        self._bases: dict[int, _Base] = {}
        self._loading = threading.Lock()
        self._threads = ThreadPoolExecutor(4, "view")
        self._preparing: dict[int, tuple[Future[Shard], float]] = {}  # by base, and since when
        self.key = ViewKey(0, 0)  # these two are the newest that it has made
        self.newest = self.get(ViewKey(index.manifest.base, index.generation), index)

    def get(self, key: ViewKey, index: Index | None = None) -> Shard:
        """Catches up first, if it must. `index` is that generation, if the caller has it open."""
        try:
            base = self._bases.get(key.base) or self._load(key, index)
            base.used = monotonic()
            return base.shards.get(key.generation) or self._advance(base, key, index)
        except OSError as error:
            raise Unavailable(f"shard {self.number} cannot read the index: {error}") from None

    def prepare(self, keys: Iterable[ViewKey]) -> tuple[list[int], str]:
        """Makes views in the background. Returns the bases that are loaded, and any failure."""
        fault, started = "", []
        for key in keys:
            work, since = self._preparing.get(key.base, (None, 0.0))
            if work is not None and not work.done():
                continue
            if work is not None and (error := work.exception()):
                is_ours = isinstance(error, LatefleetError)
                fault = str(error) if is_ours else f"it cannot load the index: {error!r}"
                if monotonic() < since + _RETRY_SECONDS:
                    continue
            if (base := self._bases.get(key.base)) and key.generation in base.shards:
                base.used = monotonic()
                continue
            started.append(self._threads.submit(self.get, key))
            self._preparing[key.base] = started[-1], monotonic()
        wait(started, _BRIEF_SECONDS)
        self.drop_unused(_UNUSED_SECONDS)
        return list(self._bases), fault

    def drop_unused(self, seconds: float) -> None:
        """Drops each base that another has outlasted by so long."""
        bases = dict(self._bases)
        last = max(base.used for base in bases.values())
        for number, base in bases.items():
            if base.used < last - seconds and number < max(bases):
                self._bases.pop(number, None)
                self._preparing.pop(number, None)
                if len(self._bases) == 1:
                    self._threads.submit(trim_cache, self._index.store, self._index.manifest)

    def _load(self, key: ViewKey, index: Index | None) -> _Base:
        with self._loading:
            if key.base in self._bases:
                return self._bases[key.base]
            index = index or self._index.at(key.generation)
            while index.manifest.base > key.base:
                index = index.at(index.manifest.base - 1)
            with Lease(index.store, index.generation):
                ranges = split(index, self._shards)[self.number]
                root = Shard(index, ranges, self._device, self._gpu_share)
                self._on_load(root)
            logging.getLogger(__name__).info("shard %d loaded base %d", self.number, key.base)
            self._index = self._index.later(index)
            base = self._bases[key.base] = _Base(root, index.manifest.folded)
            return base

    def _advance(self, base: _Base, key: ViewKey, index: Index | None) -> Shard:
        with base.advancing:
            if key.generation in base.shards:
                return base.shards[key.generation]
            index = index or self._index.at(key.generation)
            since = max((n for n in base.shards if n < key.generation), default=base.folded)
            start = base.shards.get(since, base.root)
            shard = start.changed(index.changes_after(since), self.number, self._shards)
            base.shards = dict([*base.shards.items(), (key.generation, shard)][-_KEPT_GENERATIONS:])
            self._index = self._index.later(index)
            if (key.generation, key.base) > (self.key.generation, self.key.base):
                self.key, self.newest = key, shard
            return shard
