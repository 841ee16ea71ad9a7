from unittest.mock import Mock, patch

import numpy as np
import pytest

from latefleet import wire
from latefleet.v1 import shard_pb2
from shard_worker.cascade import DeviceLost
from shard_worker.rpc.service import ShardService


def test_a_shard_that_has_lost_its_device_ends_so_that_ray_restarts_it():
    cache = Mock(number=0)
    cache.get().search_batch.side_effect = DeviceLost("gone")
    service, request = ShardService(cache), shard_pb2.ShardRequest()
    request.search.detail = 0
    wire.fill_matrices(request.queries, [np.ones((1, 4), np.float32)])
    with patch("os._exit", side_effect=SystemExit), pytest.raises(SystemExit):
        list(service.Exchange(iter([request]), Mock()))
