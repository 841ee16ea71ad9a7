"""Caches the views of one shard that coordinators are searching.

A view is a base (a set of mapped segments) with the write-ahead log applied up to a generation.
Several bases can be loaded, so the old one serves new writes while a compaction's segments load.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from time import monotonic

import psutil

from latefleet.api.errors import LatefleetError, Unavailable
from latefleet.api.status import READY, ShardStatus, ViewKey
from latefleet.forks import ForkSafePool
from latefleet.index.history import descends
from latefleet.index.leases import Lease
from latefleet.index.manifest import Header
from latefleet.index.partition import split
from latefleet.index.reader import Index
from latefleet.index.updates.cleanup import trim_cache
from shard_worker.shard import Shard

_KEPT_GENERATIONS = 4  # the latest made; and as many again of the older ones that are in use
_UNUSED_SECONDS = 5.0
_RETRY_SECONDS = 5.0
_PREPARE_WAIT_SECONDS = 0.05


class _Base:
    def __init__(self, root: Shard, folded: int) -> None:
        self.root, self.folded = root, folded
        self.shards: dict[int, tuple[Shard, Header]] = {}  # by manifest checksum, oldest first
        self.newest = 0  # the highest generation that has been asked for
        self.revisited: dict[int, float] = {}  # when each older view was last asked for
        self.advancing = threading.Lock()
        self.used = monotonic()

    def add(self, checksum: int, view: tuple[Shard, Header]) -> None:
        """A scan asks for one view again and again, however many writes come meanwhile."""
        shards, revisited = self.shards | {checksum: view}, dict(self.revisited)
        recent = list(shards)[-_KEPT_GENERATIONS:]
        older = [each for each in shards.keys() & revisited.keys() if each not in recent]
        in_use = sorted(older, key=revisited.__getitem__)[-_KEPT_GENERATIONS:]
        kept = {
            *recent,
            *(each for each in in_use if revisited[each] > self.used - _UNUSED_SECONDS),
        }
        self.shards = {each: view for each, view in shards.items() if each in kept}
        self.revisited = {each: when for each, when in revisited.items() if each in kept}
        self.newest = max(self.newest, view[1].generation)


class ShardCache:
    """Makes each view on first use. Thread-safe."""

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
        self._threads = ForkSafePool(4, "view")
        self._preparing: dict[int, tuple[Future[Shard], float]] = {}  # by base, and since when
        self.activate(index.view_key(index), index)

    def activate(self, key: ViewKey, index: Index | None = None) -> Shard:
        """Like `get`, and also makes this the view that `report` describes."""
        self.newest, self.key = self.get(key, index), key
        return self.newest

    def get(self, key: ViewKey, index: Index | None = None) -> Shard:
        """Loads the view if need be. `index` is that generation, if the caller has it open."""
        try:
            base = self._bases.get(key.base) or self._load(key, index)
            base.used = monotonic()
            if key.generation < base.newest:
                base.revisited[key.checksum] = base.used
            return (base.shards.get(key.checksum) or self._advance(base, key, index))[0]
        except OSError as error:
            raise Unavailable(f"shard {self.number} cannot read the index: {error}") from None

    def prepare(self, keys: Iterable[ViewKey]) -> tuple[list[int], str]:
        """Starts loading views in the background, and activates the first.

        Returns the bases that are loaded, and the message of any load that failed.
        """
        fault, started = "", []
        for at, key in enumerate(keys):
            make, base = self.get if at else self.activate, self._bases.get(key.base)
            if base and key.checksum in base.shards:
                make(key)
                self._preparing.pop(key.base, None)
                continue
            work, since = self._preparing.get(key.base, (None, 0.0))
            if work is not None and not work.done():
                if base:
                    base.used = monotonic()
                continue
            if work is not None and (error := work.exception()):
                is_expected = isinstance(error, LatefleetError)
                fault = str(error) if is_expected else f"it cannot load the index: {error!r}"
                if monotonic() < since + _RETRY_SECONDS:
                    continue
            started.append(self._threads.submit(make, key))
            self._preparing[key.base] = started[-1], monotonic()
        wait(started, _PREPARE_WAIT_SECONDS)
        self.drop_unused(_UNUSED_SECONDS)
        return list(self._bases), fault

    def drop_unused(self, seconds: float) -> None:
        """Drops the bases last used more than `seconds` before the most recently used one."""
        bases = dict(self._bases)
        last = max(base.used for base in bases.values())
        for digest, base in bases.items():
            if base.used < last - seconds:
                self._bases.pop(digest, None)
                self._preparing.pop(digest, None)
                if len(self._bases) == 1:
                    self._threads.submit(trim_cache, self._index.store)

    def _load(self, key: ViewKey, index: Index | None) -> _Base:
        with self._loading:
            if key.base in self._bases:
                return self._bases[key.base]
            index = index or self._open(key)
            while index.manifest.base_digest != key.base:
                index = index.ancestor(index.manifest.base - 1)
            with Lease(index.store, index.generation):
                ranges = split(index, self._shards)[self.number]
                root = Shard(index, ranges, self._device, self._gpu_share)
                self._on_load(root)
            loaded = self.number, index.manifest.base
            logging.getLogger(__name__).info("shard %d loaded base %d", *loaded)
            self._index = index
            base = self._bases[key.base] = _Base(root, index.manifest.folded)
            return base

    def _advance(self, base: _Base, key: ViewKey, index: Index | None) -> tuple[Shard, Header]:
        """Makes a view by applying later writes to its newest cached ancestor."""
        with base.advancing:
            if key.checksum in base.shards:
                return base.shards[key.checksum]
            index = self._index = index or self._open(key)
            header, start, since = index.manifest.header, base.root, base.folded
            for shard, ancestor in sorted(
                base.shards.values(), key=lambda each: -each[1].generation
            ):
                if descends(index.store, header, ancestor):
                    start, since = shard, ancestor.generation
                    break
            view = start.with_writes(index.changes_after(since), self.number, self._shards), header
            base.add(key.checksum, view)
            return view

    def _open(self, key: ViewKey) -> Index:
        store = self._index.store
        index = Index(store, self._index.manifest_at(key.generation), self._index)
        if index.view_key(index).checksum != key.checksum:
            raise Unavailable(f"{store.location} was replaced just now; try again")
        return index


def report(cache: ShardCache) -> ShardStatus:
    shard = cache.newest
    return ShardStatus(
        shard=cache.number,
        replica=0,
        state=READY,
        node=socket.gethostname(),
        pid=os.getpid(),
        device=shard.device,
        documents=shard.documents,
        vectors=shard.vectors,
        generation=cache.key.generation,
        memory_bytes=psutil.Process().memory_info().rss,
    )
