from unittest.mock import Mock, patch

import numpy as np
import pytest

from latefleet import wire
from latefleet.settings import SearchSettings
from latefleet.v1 import shard_pb2
from shard_worker.cascade import DeviceLost
from shard_worker.service import ShardService


def test_a_shard_that_has_lost_its_device_ends_so_that_ray_restarts_it():
    service = ShardService(Mock(search_batch=Mock(side_effect=DeviceLost("gone"))), 0, 1)
    request = shard_pb2.ShardRequest()
    request.search.requests.append(wire.encode_search(np.ones((1, 4)), SearchSettings()))
    with patch("os._exit", side_effect=SystemExit), pytest.raises(SystemExit):
        list(service.Exchange(iter([request]), Mock()))
