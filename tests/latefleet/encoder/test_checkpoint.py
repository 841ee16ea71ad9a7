import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import TRUST_VARIABLE, locate, resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.spec import DEFAULT_MODEL, EncoderSpec
from tests.support.tiny_model import change_json, write_tiny_model, write_tiny_pylate


def drop_tensor(folder, name):
    weights = load_file(folder / "model.safetensors")
    del weights[name]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_spec_survives_json(tiny_spec):
    assert EncoderSpec.from_json(json.loads(json.dumps(tiny_spec.to_json()))) == tiny_spec


def test_an_unknown_convention_is_refused_by_name(tiny_spec):
    with pytest.raises(InvalidArgument, match="skip_list"):
        EncoderSpec.from_json(tiny_spec.to_json() | {"skip_list": []})


def test_a_moved_model_is_accepted_where_it_now_is(tmp_path):
    spec = resolve(write_tiny_model(tmp_path / "old"))
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(InvalidArgument, match="does not exist"):
        locate(spec)
    assert locate(spec, tmp_path / "new").folder.name == "new"


def test_another_model_is_refused(tiny_spec, tmp_path):
    with pytest.raises(InvalidArgument, match="not the one this index was built with"):
        Encoder(tiny_spec, model=write_tiny_model(tmp_path, seed=1))


def test_a_model_changed_in_place_is_refused(tmp_path):
    spec = resolve(write_tiny_model(tmp_path))
    write_tiny_model(tmp_path, layer_norm_eps=1e-3)
    with pytest.raises(InvalidArgument, match="not the one this index was built with"):
        Encoder(spec)


def test_missing_projection_weights_are_refused(tmp_path):
    drop_tensor(write_tiny_model(tmp_path), "linear.weight")
    with pytest.raises(InvalidArgument, match="no projection weights"):
        resolve(tmp_path)


@pytest.mark.parametrize("precision", ["int16", "fp32"])
def test_missing_backbone_weights_are_refused_not_made_up(tmp_path, precision):
    drop_tensor(write_tiny_model(tmp_path), "bert.encoder.layer.1.output.dense.weight")
    with pytest.raises(InvalidArgument, match=r"layer\.1\.output\.dense\.weight"):
        Encoder(resolve(tmp_path), precision=precision)


@pytest.mark.parametrize("precision", ["int16", "fp32"])
def test_weights_of_another_shape_are_refused_not_made_up(tmp_path, precision):
    change_json(write_tiny_model(tmp_path) / "config.json", intermediate_size=48)
    with pytest.raises(InvalidArgument, match=r"intermediate\.dense\.\w+ of shape \(48,"):
        Encoder(resolve(tmp_path), precision=precision)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_refused_by_name(tmp_path, name):
    path = write_tiny_model(tmp_path) / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InvalidArgument, match=f"{name} is damaged"):
        Encoder(resolve(tmp_path))
    path.unlink()
    with pytest.raises(InvalidArgument, match=f"has no {name}"):
        resolve(tmp_path)


def test_the_checkpoints_own_conventions_are_pinned(tmp_path):
    stored = {"query_maxlen": 16, "attend_to_mask_tokens": True, "mask_punctuation": False}
    (write_tiny_model(tmp_path) / "artifact.metadata").write_text(json.dumps(stored))
    tokenizer = Encoder(resolve(tmp_path)).tokenizer
    assert tokenizer.query("river").attended == 16
    assert tokenizer.split("a?!").count() == 6


def test_another_similarity_is_refused(tmp_path):
    (write_tiny_model(tmp_path) / "artifact.metadata").write_text('{"similarity": "l2"}')
    with pytest.raises(InvalidArgument, match="'l2' similarity"):
        resolve(tmp_path)


@pytest.mark.parametrize("form", ["pytorch_model.bin", "bfloat16"])
def test_other_weight_files_give_the_same_vectors(tiny_encoder, tmp_path, form):
    import safetensors.torch
    import torch

    path = write_tiny_model(tmp_path) / "model.safetensors"
    weights = {name: torch.tensor(values) for name, values in load_file(path).items()}
    path.unlink()
    if form == "bfloat16":
        safetensors.torch.save_file({n: values.bfloat16() for n, values in weights.items()}, path)
    else:
        torch.save(weights, tmp_path / form)
    vectors = Encoder(resolve(tmp_path)).encode_queries(["river"])
    np.testing.assert_allclose(vectors, tiny_encoder.encode_queries(["river"]), atol=0.01)


@pytest.mark.model
def test_a_cached_hub_model_is_pinned_and_found_without_the_hub(monkeypatch):
    spec = resolve(DEFAULT_MODEL)
    monkeypatch.setattr("latefleet.encoder.hub._download", lambda *_: pytest.fail("asked the hub"))
    assert (len(spec.revision), spec.dim, spec.max_tokens) == (40, 128, 512)
    assert resolve(DEFAULT_MODEL) == resolve(f"{DEFAULT_MODEL}@{spec.revision}") == spec
    assert locate(spec).folder.name == spec.revision


@pytest.mark.parametrize(
    ("write", "lacking"),
    [
        (write_tiny_model, "artifact.metadata"),
        (write_tiny_model, "model.safetensors"),
        (write_tiny_pylate, "modules.json"),
        (write_tiny_pylate, "1_Dense/model.safetensors"),
        (write_tiny_pylate, None),
    ],
)
def test_a_cache_that_another_program_filled_is_completed(tmp_path, monkeypatch, write, lacking):
    whole, commit = write(tmp_path / "whole"), "a" * 40
    if write is write_tiny_model:
        (whole / "artifact.metadata").write_text('{"query_maxlen": 16}')
    cached = shutil.copytree(whole, tmp_path / "models--some--model" / "snapshots" / commit)
    if lacking:
        (cached / lacking).unlink()
        (cached / lacking).with_name("pytorch_model.bin").write_bytes(b"other bytes")

    def download(name, file, revision):
        assert lacking, "asked the hub"
        return shutil.copy(whole / file, cached / file)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    spec = resolve(f"some/model@{commit}")
    assert spec == replace(resolve(whole), name="some/model", revision=commit)


def test_a_colbert_ai_spec_holds_only_what_the_first_version_reads(tiny_spec):
    assert " ".join(tiny_spec.to_json()) == (
        "name revision fingerprint dim max_tokens query_marker document_marker query_length "
        "attend_to_masks drop_punctuation"
    )


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"interaction": "flipr"}, "interaction to 'flipr'"),
        ({"config": {"mask_punctuation": "no"}}, "mask_punctuation to 'no'"),
        ({"query_maxlen": 4000}, "query length"),
    ],
)
def test_metadata_that_is_not_understood_is_refused_by_name(tmp_path, stored, cause):
    (write_tiny_model(tmp_path) / "artifact.metadata").write_text(json.dumps(stored))
    with pytest.raises(InvalidArgument, match=cause):
        Encoder(resolve(tmp_path))


def test_a_models_own_code_runs_only_with_consent(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path / "own", auto_map={"AutoModel": "own.Negated"})
    (model / "own.py").write_text(
        "from transformers import BertModel\n"
        "class Negated(BertModel):\n"
        "    def forward(self, **inputs):\n"
        "        return [-super().forward(**inputs)[0]]\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    with monkeypatch.context() as trusting:
        trusting.setenv(TRUST_VARIABLE, "1")
        spec = resolve(model)
        (own,) = Encoder(spec).encode_queries(["river"])
    (plain,) = Encoder(resolve(write_tiny_model(tmp_path / "plain"))).encode_queries(["river"])
    np.testing.assert_allclose(own, -plain, atol=0.01)
    for load in (lambda: resolve(model), lambda: Encoder(spec)):
        with pytest.raises(InvalidArgument, match=TRUST_VARIABLE):
            load()


@pytest.mark.parametrize("content", [{"epoch": 1, "model_state_dict": {}}, [1]])
def test_a_torch_file_that_is_not_weights_is_refused(tmp_path, content):
    import torch

    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    torch.save(content, tmp_path / "pytorch_model.bin")
    with pytest.raises(InvalidArgument, match="tensors by name"):
        resolve(tmp_path)


def test_a_malformed_model_name_is_refused():
    with pytest.raises(InvalidArgument, match="neither a folder nor a hub model"):
        resolve("models/mine/final")


def test_a_marker_that_the_vocabulary_lacks_is_the_unknown_token_as_in_colbert_ai(tmp_path):
    path = write_tiny_model(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace("[unused", "[spare"))
    tokenizer = Encoder(resolve(tmp_path)).tokenizer
    assert tokenizer.query_tokens("river", 4) == ["[CLS]", "[UNK]", "river", "[SEP]"]
    [window] = tokenizer.split("river 🌊").windows
    assert window.kept.tolist() == [True, True, True, False, True]


@pytest.fixture(scope="module")
def xmod(tmp_path_factory):
    import torch
    import transformers

    folder = write_tiny_model(tmp_path_factory.mktemp("xmod"))
    projection = load_file(folder / "model.safetensors")["linear.weight"]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.XmodConfig(
        vocab_size=200,
        num_hidden_layers=1,
        max_position_embeddings=66,
        languages=["en_XX", "de_DE"],
        initializer_range=0.3,
        **sizes,
    )
    torch.manual_seed(0)
    transformers.XmodModel(config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors") | {"linear.weight": projection}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_xmod_encodes_text_that_fills_its_positions(xmod):
    encoder = Encoder(resolve(f"{xmod}#en_XX"))
    texts = ["river " * words for words in range(60, 66)]
    assert [len(vectors) for vectors in encoder.encode_documents(texts)] == [63, 64, 68, 69, 70, 71]


def test_xmod_runs_the_language_that_the_spec_pins(xmod):
    english, german = (resolve(f"{xmod}#{language}") for language in ("en_XX", "de_DE"))
    encoders = Encoder(english), Encoder(german), Encoder(german, model=xmod)
    first, second, moved = (encoder.encode_queries(["river"])[0] for encoder in encoders)
    assert abs(first - second).max() > 0.05
    np.testing.assert_array_equal(second, moved)


def test_a_language_must_be_one_that_the_model_has(xmod, tiny_spec):
    for model in (xmod, f"{xmod}#fr_XX"):
        with pytest.raises(InvalidArgument, match="it has en_XX, de_DE"):
            resolve(model)
    with pytest.raises(InvalidArgument, match="no languages to choose from"):
        resolve(f"{tiny_spec.name}#en_XX")
