"""Decides which writes and search settings of an index survive a rebuild or a switch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from latefleet.api.errors import DamagedIndex, InvalidArgument
from latefleet.index.history import find_generation
from latefleet.index.manifest import Manifest, read_manifest
from latefleet.storage.store import Store


def check_writes(store: Store, until: int, since: int | None, discard: bool) -> int:
    """Refuses to drop the writes up to generation `until` without --since or --discard-writes.

    Returns the generation after which writes are to be replayed.
    """
    if since is not None:
        if not 1 <= since <= until:
            raise InvalidArgument(f"--since must be a generation from 1 to {until}, not {since}")
        with suppress(DamagedIndex):  # the commit reports the damage, if it matters
            check_journal(read_manifest(store, find_generation(store)), since, discard)
        return since
    if discard:
        return until
    try:
        if not has_writes(store, read_manifest(store, find_generation(store)), until):
            return until
        fact = "has taken upserts or deletes that its new content may lack"
    except DamagedIndex as error:
        if until == 1:
            return until
        fact = f"may have taken upserts or deletes, but is too damaged to tell ({error})"
    raise InvalidArgument(
        f"{store.location} {fact}. To keep them, pass --since with the generation that `status` "
        "showed when the new corpus was taken. To drop them, pass --discard-writes"
    )


def has_writes(store: Store, manifest: Manifest, until: int) -> bool:
    """Whether the index has writes up to generation `until` that its build's corpus may lack."""
    if manifest.build.get("came_with_writes"):
        return True
    since = manifest.build.get("since", 0)
    if since < min(manifest.forgotten, until):
        return True
    records = [each for each in (*manifest.logs, *manifest.journal) if each.generation > since]
    if not records:
        return False
    from latefleet.index.updates.journal import entries  # brings in numba; drivers do without

    written_in = (entries(store, each)[:, 1] for each in records)
    return any(((since < written) & (written <= until)).any() for written in written_in)


def check_journal(manifest: Manifest, since: int, discard: bool) -> None:
    """Refuses to replay the writes after `since` if the journal has forgotten some of them."""
    if since < manifest.forgotten and not discard:
        raise InvalidArgument(
            f"so much has been written since generation {since} that the index can tell only what "
            f"came after generation {manifest.forgotten}, and nothing was replaced. Take a newer "
            "corpus, or pass --discard-writes to go on without some of the writes between them"
        )


def with_since(content: Manifest, since: int, came_with_writes: bool = False) -> Manifest:
    """Records, for `has_writes`, that `content` accounts for the writes up to `since`."""
    build = content.build | {"since": since, "came_with_writes": came_with_writes}
    return replace(content, build=build)


@contextmanager
def keeping_defaults(store: Store, content: Manifest) -> Iterator[Manifest]:
    """Yields `content` with the search defaults to keep, and then logs any that were dropped.

    If it has none, it takes the old index's: all if model, nbits and pooling match, or else `k`.
    """

    def kind(manifest: Manifest) -> tuple[object, ...]:
        return manifest.model, manifest.nbits, manifest.build.get("pool", 1)

    stored, kept = {}, content.search_defaults
    cause = "the new content has settings of its own"
    with suppress(DamagedIndex):
        old = read_manifest(store, find_generation(store))
        stored = old.search_defaults
        if not kept:
            is_alike, cause = kind(old) == kind(content), "the model, nbits or pooling changed"
            kept = {name: value for name, value in stored.items() if is_alike or name == "k"}
    yield replace(content, search_defaults=kept)
    if lost := [f"{name}={value}" for name, value in stored.items() if kept.get(name) != value]:
        logging.getLogger(__name__).warning(
            "dropped the stored search settings %s, because %s; `latefleet tune` finds new ones",
            ", ".join(lost),
            cause,
        )
