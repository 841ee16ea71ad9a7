"""The ids by which a caller keeps a write that it gave up on from landing after its next one."""

from collections.abc import Sequence

from latefleet.api.errors import InvalidArgument

MAX_ABANDONED_WRITES = 1_000  # that a request names, and that an index remembers
_LONGEST = 64


def check_write_ids(write_id: str, abandoned: Sequence[str]) -> None:
    if len(abandoned) > MAX_ABANDONED_WRITES:
        raise InvalidArgument(f"abandoned_writes takes at most {MAX_ABANDONED_WRITES:,} ids")
    if not all(abandoned) or max(map(len, [write_id, *abandoned])) > _LONGEST:
        raise InvalidArgument(f"the id of a write has 1 to {_LONGEST} characters")
