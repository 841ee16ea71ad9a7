"""Makes an index hold what another holds, or what it held before its last rebuild or switch."""

from dataclasses import replace

from latefleet.errors import InvalidArgument
from latefleet.index.checksums import checked_file
from latefleet.index.groups import Group
from latefleet.index.manifest import read_manifest
from latefleet.index.reader import Index
from latefleet.index.staging import staging_folder
from latefleet.index.updates.compaction import fold
from latefleet.index.updates.entries import encoder_loader
from latefleet.index.updates.replacement import Carry, replace_content
from latefleet.index.updates.segments import new_name


def switch_back(index: Index, discard: bool, model: str | None = None) -> Index:
    if (previous := index.manifest.previous) is None:
        raise InvalidArgument(
            f"{index.store.location} has nothing to switch back to: it was never rebuilt or "
            "switched, or `compact --drop-previous` has run since"
        )
    earlier = Index(index.store, read_manifest(index.store, previous.generation, previous.path))
    return _switch(index, earlier, Carry(previous.generation, discard, encoder_loader(model)))


def switch_to(
    index: Index, other: Index, since: int | None, discard: bool, model: str | None = None
) -> Index:
    manifest = index.manifest
    if since is None and (manifest.changes or manifest.journal):
        raise InvalidArgument(
            f"{index.store.location} has taken writes that {other.store.location} may lack. Pass "
            "--since with the generation that `status` showed when the new corpus was taken, and "
            f"later writes are carried over; --since {index.generation} carries over none so far"
        )
    if since is not None and not 0 <= since <= index.generation:
        raise InvalidArgument(f"--since must be a generation up to {index.generation}, not {since}")
    since = index.generation if since is None else since
    return _switch(index, other, Carry(since, discard, encoder_loader(model)))


def _switch(index: Index, other: Index, carry: Carry) -> Index:
    store = index.store
    foreign = {group.path for group in other.manifest.groups if other.store != store}

    def own(group: Group) -> Group:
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
            for each in fold(other, store, staging, thorough=False)
        )
        content = replace(other.manifest, codebook=own(other.manifest.codebook), segments=segments)
        return replace_content(index, content, carry, keep_previous=True)
