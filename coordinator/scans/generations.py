"""Finds the generation that a cursor names, and keeps it from clean-up between a scan's pages."""

import threading
from time import monotonic

from coordinator.search.view import IndexView
from latefleet.api.errors import InvalidArgument
from latefleet.api.scans import Cursor
from latefleet.index.history import generations
from latefleet.index.leases import Lease

_MOST_SCANS = 4096  # past those, the scan that was read longest ago is forgotten
_SWEEP_SECONDS = 1.0


def view_at(newest: IndexView, cursor: Cursor) -> IndexView:
    view, wanted = newest, cursor.generation
    if 0 < wanted < newest.generation and wanted in generations(newest.index.store, wanted):
        view = IndexView.of(newest.index.ancestor(wanted), newest.encoding)
    if not _is_at(view, cursor):
        raise InvalidArgument(
            f"the scan's generation, {wanted}, is no longer kept. Scan again without the cursor; "
            "give the last id as `after` to go on from there in the newest generation"
        )
    return view


class OpenScans:
    """A server's unfinished scans. One lease, on the oldest of their views, protects them all."""

    def __init__(self) -> None:
        self._scans: dict[int, tuple[IndexView, float]] = {}  # with the time when each expires
        self._lease: Lease | None = None
        self._lock = threading.Lock()

    def view_at(self, newest: IndexView, cursor: Cursor) -> IndexView:
        kept, _ = self._scans.get(cursor.scan, (newest, 0))
        is_older = cursor.generation < newest.generation
        return kept if is_older and _is_at(kept, cursor) else view_at(newest, cursor)

    def keep(self, view: IndexView, cursor: Cursor, seconds: float) -> None:
        """Keeps a scan's view for so long from now. With 0 it ends the scan."""
        with self._lock:
            self._scans.pop(cursor.scan, None)
            if not seconds:
                return self._drop_expired()
            self._scans[cursor.scan] = view, monotonic() + seconds
            if len(self._scans) > _MOST_SCANS:
                del self._scans[next(iter(self._scans))]
            needed = view.base_index.generation
            if self._lease is None:
                self._lease = Lease(view.index.store, needed)
                self._sweep_later(self._lease)
            elif needed < self._lease.generation:
                self._lease.generation = needed
            else:
                return
            self._lease.renew()  # the generation's grace period may be nearly over

    def close(self) -> None:
        with self._lock:
            self._scans.clear()
            self._drop_expired()

    def _sweep_later(self, lease: Lease) -> None:
        def sweep() -> None:
            with self._lock:
                self._drop_expired()
                if self._lease is lease:
                    self._sweep_later(lease)

        timer = threading.Timer(_SWEEP_SECONDS, sweep)
        timer.daemon = True
        timer.start()

    def _drop_expired(self) -> None:
        now = monotonic()
        self._scans = {scan: kept for scan, kept in self._scans.items() if kept[1] > now}
        if self._lease and self._scans:
            views = (view for view, _ in self._scans.values())
            self._lease.generation = min(view.base_index.generation for view in views)
        elif self._lease:
            self._lease.close()
            self._lease = None


def _is_at(view: IndexView, cursor: Cursor) -> bool:
    return (view.generation, view.key.checksum) == (cursor.generation, cursor.checksum)
