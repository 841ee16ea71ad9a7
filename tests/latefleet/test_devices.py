import pytest
import torch

from coordinator import Searcher
from latefleet.api.errors import InvalidArgument
from latefleet.devices import choose_device
from tests.support.topics import write_topics


@pytest.fixture
def gpu(monkeypatch):
    """What torch reports beside a usable GPU."""
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")


def test_a_usable_gpu_is_chosen_unless_the_cpu_is_asked_for(gpu):
    assert [choose_device(name) for name in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("torch.version.cuda", None, "CUDA build of torch"),
        ("torch.cuda.is_available", lambda: False, "finds none"),
        ("torch.cuda.get_device_capability", lambda: (7, 5), "a card lacks"),
    ],
)
def test_without_one_cuda_raises_and_auto_warns(gpu, monkeypatch, caplog, name, value, cause):
    monkeypatch.setattr(name, value)
    with pytest.raises(InvalidArgument, match=cause):
        choose_device("cuda")
    assert choose_device("auto") == "cpu"
    assert cause in caplog.text


def test_a_searcher_refuses_a_missing_gpu_when_it_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    index = write_topics(tmp_path, documents=30).index
    with pytest.raises(InvalidArgument, match="use device cpu"):
        Searcher.open(index, device="cuda")
    assert Searcher.open(index, device="auto").status().shards[0].device == "cpu"
