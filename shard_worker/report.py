"""A loaded shard's row in a status report."""

import os
import socket
from typing import TYPE_CHECKING

import psutil

from latefleet.api.status import READY, ShardStatus

if TYPE_CHECKING:
    from shard_worker.views import Views


def report(views: "Views") -> ShardStatus:
    shard = views.newest
    return ShardStatus(
        shard=views.number,
        replica=0,
        state=READY,
        node=socket.gethostname(),
        pid=os.getpid(),
        device=shard.device,
        documents=shard.documents,
        vectors=shard.vectors,
        generation=views.key.generation,
        memory_bytes=psutil.Process().memory_info().rss,
    )
