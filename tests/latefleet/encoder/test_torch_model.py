"""The GPU's path on CPU tensors: latefleet's own layers, and the shapes of the graphs."""

import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latefleet.api.errors import InvalidArgument
from latefleet.cuda.streams import HostStream
from latefleet.encoder import torch_model
from latefleet.encoder.backbones.known import architecture
from latefleet.encoder.backbones.torch_layers import TorchLayers
from latefleet.encoder.checkpoint import locate, resolve
from latefleet.encoder.encoder import Encoder
from tests.support.tiny_model import write_tiny_model, write_tiny_modernbert

MODELS = {
    "bert": lambda folder: write_tiny_model(folder, layer_norm_eps=0.1),
    # So short a reach leaves most of a query's padding with no key to attend to.
    "modernbert": lambda folder: write_tiny_modernbert(folder, local_attention=7, mlp_bias=True),
    "other": lambda folder: write_tiny_model(folder, hidden_act="relu"),
}


def as_on_gpu(spec):
    with patch.object(torch_model, "_open_stream", lambda device: HostStream()):
        return Encoder(spec, device="cuda")


@pytest.fixture(scope="module", params=MODELS)
def encoders(request, tmp_path_factory):
    spec = resolve(MODELS[request.param](tmp_path_factory.mktemp(request.param)))
    return as_on_gpu(spec), Encoder(spec, precision="fp32", threads=1)


@settings(max_examples=8)
@given(words=st.lists(st.sampled_from([1, 9, 29, 30, 70, 125]), min_size=1, max_size=5))
def test_a_query_has_the_vectors_that_transformers_gives_it_alone_in_any_batch(encoders, words):
    ours, reference = encoders
    texts = [" ".join((["river", "toll", "part"] * 50)[n % 3 :][:n]) for n in words]
    for text, vectors in zip(texts, ours.encode_queries(texts), strict=True):
        np.testing.assert_allclose(vectors, reference.encode_queries([text])[0], atol=5e-3)


def test_a_batch_on_the_device_has_the_vectors_of_its_documents(encoders):
    ours, reference = encoders
    windows = [ours.tokenizer.document(text)[0] for text in ("the toll", "river water " * 9)]
    ids = np.array([np.pad(each.ids, (0, 24 - len(each.ids))) for each in windows])
    vectors = ours.encode_on_device(ids, np.array([len(each.ids) for each in windows], np.int32))
    assert vectors.isfinite().all()
    for row, expected in zip(vectors, reference.encode_windows(windows), strict=True):
        np.testing.assert_allclose(row[: len(expected)], expected, atol=5e-3)


def test_the_cpu_kernels_give_no_tensors(tiny_encoder):
    with pytest.raises(InvalidArgument, match="fp16 and fp32"):
        tiny_encoder.encode_on_device(np.ones((1, 8), np.int32), np.ones(1, np.int32))


def test_after_warming_every_small_batch_of_queries_is_one_replay(tiny_spec):
    encoder, replays = as_on_gpu(tiny_spec), []

    def capture(stream, work):
        return lambda: replays.append(work) or work()

    with patch.object(HostStream, "capture", capture):
        encoder.warm()
    for texts in (["river"], ["river"] * 33, ["river", "the toll " * 40, "a " * 40]):
        replays.clear()
        encoder.encode_queries(texts)
        assert len(replays) == 1


@pytest.mark.parametrize("model", ["bert", "modernbert"])
def test_the_layers_never_read_a_value_on_the_host(tmp_path, model):
    """That would abort a capture. Meta tensors have no values, so reading one raises."""
    checkpoint, meta = locate(resolve(MODELS[model](tmp_path))), torch.device("meta")
    layers = TorchLayers(architecture(checkpoint.config)(checkpoint), meta, torch.float16)
    ids = torch.empty((2, 32), dtype=torch.int32, device=meta)
    assert layers(ids, ids > 0).shape == (2, 32, 32)


def test_half_precision_imports_neither_transformers_nor_numba(tiny_spec):
    code = (
        "import sys; from latefleet.encoder import checkpoint, encoder;"
        "encoder.Encoder(checkpoint.resolve(sys.argv[1]), precision='fp16').warm();"
        "print(*{'transformers', 'numba'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_spec.name]).split() == []


def test_a_model_that_may_see_padding_gets_as_much_in_any_batch(tmp_path):
    encoder = as_on_gpu(resolve(MODELS["other"](tmp_path)))
    with patch.object(encoder._model, "_backbone", wraps=encoder._model._backbone) as backbone:
        for count in (1, 40):
            encoder.encode_queries(["river"] * count, 90)
    assert [call.args[0].shape for call in backbone.call_args_list] == [(1, 96), (40, 96)]
