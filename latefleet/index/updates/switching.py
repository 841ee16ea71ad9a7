"""Makes an index hold what another holds, or what it held before its last rebuild or switch."""

from dataclasses import replace

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.cache import EncoderCache
from latefleet.index.leases import staging_folder
from latefleet.index.manifest import Manifest, read_manifest
from latefleet.index.reader import Index
from latefleet.index.segment_writer import new_name
from latefleet.index.updates.carry_over import (
    check_writes,
    has_writes,
    keeping_defaults,
    with_since,
)
from latefleet.index.updates.compaction import flush
from latefleet.index.updates.swap import Replay, swap_content
from latefleet.storage.checksums import checked_file
from latefleet.storage.groups import ZarrGroup


def switch_back(index: Index, discard: bool, model: str | None = None) -> Index:
    if (previous := index.manifest.previous) is None:
        raise InvalidArgument(
            f"{index.store.location} has nothing to switch back to: it was never rebuilt or "
            "switched, or `compact --drop-previous` has run since"
        )
    earlier = Index(index.store, read_manifest(index.store, previous.generation, previous.path))
    replay = Replay(previous.generation, discard, EncoderCache(model))
    return _switch(index, earlier, earlier.manifest, replay)


def switch_to(
    index: Index, other: Index, since: int | None, discard: bool, model: str | None = None
) -> Index:
    since = check_writes(index.store, index.generation, since, discard)
    content = with_since(
        other.manifest, since, has_writes(other.store, other.manifest, other.generation)
    )
    return _switch(index, other, content, Replay(since, discard, EncoderCache(model)))


def _switch(index: Index, other: Index, content: Manifest, replay: Replay) -> Index:
    store = index.store
    foreign = {group.path for group in other.manifest.groups if other.store != store}

    def own(group: ZarrGroup) -> ZarrGroup:
        if group.path not in foreign:
            return group
        copy = replace(group, path=f"{group.path.partition('/')[0]}/{new_name()}")
        for key, record in group.files.items():
            source = checked_file(other.store, f"{group.path}/{key}", record)
            store.put(f"{copy.path}/{key}", source)
        return copy

    with staging_folder(store, index.generation) as staging:
        segments = tuple(
            replace(each, group=own(each.group), deletions=each.deletions and own(each.deletions))
            for each in flush(other, store, staging, thorough=False)
        )
        content = replace(content, codebook=own(content.codebook), segments=segments)
        with keeping_defaults(store, content) as content:
            return swap_content(index, content, replay, keep_previous=True)
