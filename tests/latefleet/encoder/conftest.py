import pytest

from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def tiny_spec(tmp_path_factory):
    return resolve(write_tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def tiny_encoder(tiny_spec):
    return Encoder(tiny_spec, threads=2)
