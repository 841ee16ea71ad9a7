"""A loaded shard's row in a status report."""

import os
import socket
from typing import TYPE_CHECKING

import psutil

from latefleet.status import READY, ShardStatus

if TYPE_CHECKING:
    from shard_worker.shard import Shard


def report(shard: "Shard", number: int, generation: int) -> ShardStatus:
    return ShardStatus(
        shard=number,
        replica=0,
        state=READY,
        node=socket.gethostname(),
        pid=os.getpid(),
        device=shard.device,
        documents=shard.documents,
        vectors=shard.vectors,
        generation=generation,
        memory_bytes=psutil.Process().memory_info().rss,
    )
