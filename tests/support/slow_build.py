"""A build that keeps its workers busy, without using a CPU, until they are on enough nodes.

python -m tests.support.slow_build FOLDER NODES
"""

import sys
import time
from pathlib import Path

import ray

from cluster.build.driver import build_index
from cluster.runtime import worker_pool
from latefleet import VectorStream
from tests.support.stored_indexes import unit_vectors


class Waiting(VectorStream):
    name, parts, dim = "waiting", 16, 16

    def __init__(self, marks, nodes):
        self.marks, self.nodes = marks, nodes

    def documents(self, part):
        (self.marks / ray.get_runtime_context().get_node_id()).touch()
        while len(list(self.marks.iterdir())) < self.nodes:
            time.sleep(0.2)
        return [{"id": str(part)}]

    def lengths(self, part):
        return [20]

    def vectors(self, part):
        return unit_vectors([20], seed=part)[0]


if __name__ == "__main__":
    (marks := Path(sys.argv[1], "nodes")).mkdir(parents=True)
    worker_pool.NOTICE_SECONDS = 1
    build_index(Waiting(marks, int(sys.argv[2])), Path(sys.argv[1], "index"))
