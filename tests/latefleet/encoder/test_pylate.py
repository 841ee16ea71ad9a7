"""Each convention of PyLate's format. scripts/compare_with_library.py runs PyLate itself."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import locate, resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.tokenization import Tokenizer
from tests.support.tiny_model import change_json, write_tiny_encoder, write_tiny_pylate

SETTINGS = "config_sentence_transformers.json"


@pytest.fixture
def tokenizer(tmp_path):
    return lambda **settings: Tokenizer(resolve(write_tiny_pylate(tmp_path, **settings)))


def words(tokenizer, text, truncate=None):
    spans = tokenizer.document_spans(text, truncate, keep_unreadable=True)
    return [span and text[slice(*span)] for span in spans]


def by_transformers(folder, ids, dense):
    """The backbone, and then each Dense module in its turn."""
    import torch
    import transformers

    backbone = transformers.AutoModel.from_pretrained(folder)
    vectors = backbone(input_ids=torch.tensor(ids[None]).long())[0][0].detach().numpy()
    for number, (_, _, residual) in enumerate(dense, 1):
        module = load_file(folder / f"{number}_Dense" / "model.safetensors")
        projected = vectors @ module["linear.weight"].T + module.get("linear.bias", 0)
        if residual:
            projected += vectors @ module.get("residual.weight", np.eye(vectors.shape[1])).T
        vectors = projected
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("precision", ["int16", "fp32"])
@pytest.mark.parametrize(
    "dense",
    [
        [(128, False, False)],
        [(96, True, False)],
        [(32, True, True), (64, True, False), (48, False, True)],
    ],
)
def test_dense_modules_are_applied_in_turn(tmp_path, dense, precision):
    encoder = Encoder(resolve(write_tiny_pylate(tmp_path, dense=dense)), precision=precision)
    expected = by_transformers(tmp_path, encoder.tokenizer.document("the toll")[0].ids, dense)
    assert encoder.spec.dim == dense[-1][0]
    np.testing.assert_allclose(encoder.encode_documents(["the toll"])[0], expected, atol=2e-3)


def test_a_modernbert_backbone_is_read(tmp_path):
    import transformers

    size = json.loads((write_tiny_pylate(tmp_path) / "config.json").read_text())["vocab_size"]
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    special = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(vocab_size=size, num_hidden_layers=2, **shape, **special)
    transformers.ModernBertModel(config).save_pretrained(tmp_path)
    encoder = Encoder(resolve(tmp_path), precision="fp32")
    ids = encoder.tokenizer.document("the toll")[0].ids
    expected = by_transformers(tmp_path, ids, [(48, False, False)])
    np.testing.assert_allclose(encoder.encode_documents(["the toll"])[0], expected, atol=1e-5)


def test_layer_norms_under_tensorflows_names_are_read(tmp_path):
    path = write_tiny_pylate(tmp_path) / "model.safetensors"
    expected = Encoder(resolve(tmp_path)).encode_queries(["river"])
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(path).items()
    }
    save_file(renamed, path)
    np.testing.assert_array_equal(Encoder(resolve(tmp_path)).encode_queries(["river"]), expected)


@pytest.mark.parametrize(
    ("settings", "tokens", "attended"),
    [
        ({}, "[CLS]|[Q] |river|[SEP]" + "|[MASK]" * 28, 4),
        ({"query_length": 5}, "[CLS]|[Q] |river|[SEP]|[MASK]", 4),
        ({"query_length": 5, "attend_to_expansion_tokens": True}, None, 5),
        ({"do_query_expansion": False}, "[CLS]|[Q] |river|[SEP]", 4),
        ({"query_length": 4, "query_prefix": ""}, "[CLS]|river|[SEP]|[MASK]", 3),
        ({"query_length": 4, "query_prefix": "[unused0]"}, "[CLS]|[unused0]|river|[SEP]", 4),
    ],
)
def test_a_query_follows_the_checkpoints_settings(tokenizer, settings, tokens, attended):
    made = tokenizer(**settings)
    assert tokens in (None, "|".join(made.query_tokens("river")))
    assert made.query("river").attended == attended


def test_without_expansion_query_maxlen_only_cuts(tokenizer):
    made = tokenizer(do_query_expansion=False)
    assert [len(made.query("river " * count, 8).ids) for count in (1, 50)] == [4, 8]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [None, None, "the", "toll", "🌊", None]),
        ({"document_prefix": ""}, [None, "the", "toll", "🌊", None]),
        ({"skiplist_words": []}, [None, None, "the", "toll", ",", "🌊", None]),
        ({"skiplist_words": ["the", "unheard"]}, [None, None, "toll", ",", None]),
    ],
)
def test_a_document_follows_the_checkpoints_settings(tokenizer, settings, kept):
    assert words(tokenizer(**settings), "\n the toll, 🌊 ") == kept


def test_windows_have_the_checkpoints_length_unless_truncate_replaces_it(tokenizer):
    made = tokenizer(document_length=13)
    assert [len(window.ids) for window in made.document("river " * 30)] == [13] * 3
    assert [len(window.ids) for window in made.document("river " * 30, truncate=20)] == [20]
    assert words(made, "toll " * 10 + "river " * 10)[12:16] == [None, None, None, "river"]


def test_a_prefix_in_the_text_stays_text(tokenizer):
    assert tokenizer().query_tokens("a [Q] a")[2:7] == ["a", "[", "q", "]", "a"]


def test_spans_survive_stripping_lower_case_and_byte_level_tokens(tmp_path):
    write_tiny_pylate(tmp_path, skiplist_words=[])
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["[CLS]", "[SEP]", "[MASK]", "[Q] ", "[D] "]
    trained.train_from_iterator(["i\u0307z toll"], 300, 1, False, special)
    trained.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    trained.save(str(tmp_path / "tokenizer.json"))
    change_json(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    found = words(Tokenizer(resolve(tmp_path)), " \n\u0130Z TOLL🌊 ")
    assert found == [None, None, "\u0130", "\u0130", "Z", "TOLL", *"🌊" * 4, None]


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        (SETTINGS, "prompts", {"query": "search_query: "}),
        (SETTINGS, "similarity_fn_name", "euclidean"),
        (SETTINGS, "truncate_dim", 16),
        (SETTINGS, "query_length", "32"),
        (SETTINGS, "skiplist_words", [1]),
        ("sentence_bert_config.json", "model_args", {}),
        ("tokenizer_config.json", "padding_side", "left"),
        ("tokenizer.json", "post_processor", None),
        ("1_Dense/config.json", "activation_function", "torch.nn.modules.activation.Tanh"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(tmp_path, file, setting, value):
    change_json(write_tiny_pylate(tmp_path) / file, **{setting: value})
    with pytest.raises(InvalidArgument, match=f"sets {setting} to .* in {file}"):
        Tokenizer(resolve(tmp_path))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ({"type": "sentence_transformers.models.Pooling", "path": "2_Pooling"}, "Pooling"),
        ({"type": "pylate.models.Dense.Dense", "path": "../1_Dense"}, "path"),
        ({"type": "pylate.models.Dense.Dense", "path": "2_Dense"}, "has no 2_Dense"),
        ({"type": "pylate.models.Dense.Dense", "path": "1_Dense"}, "lacks the weights"),
        ("Dense", "damaged"),
    ],
)
def test_a_module_that_is_not_understood_is_refused(tmp_path, module, cause):
    path = write_tiny_pylate(tmp_path) / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), module]))
    with pytest.raises(InvalidArgument, match=cause):
        resolve(tmp_path)


def test_a_prefix_that_is_not_one_token_is_refused(tokenizer):
    with pytest.raises(InvalidArgument, match="lacks the token 'query: '"):
        tokenizer(query_prefix="query: ")


def test_a_sentence_embedding_model_gets_no_random_projection(tmp_path):
    pooling = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (write_tiny_encoder(tmp_path) / "modules.json").write_text(json.dumps(pooling))
    with pytest.raises(InvalidArgument, match="latefleet train"):
        resolve(tmp_path)


def test_token_projections_of_another_type_are_not_taken_for_a_plain_encoder(tmp_path):
    path = write_tiny_pylate(tmp_path) / "modules.json"
    path.write_text(path.read_text().replace("pylate.models.Dense", "sentence_transformers.models"))
    with pytest.raises(InvalidArgument, match=r"a module's type to .*models\.Dense"):
        resolve(tmp_path)


def test_an_index_pins_the_dense_weights_and_the_settings(tmp_path):
    spec = resolve(write_tiny_pylate(tmp_path, do_query_expansion=False))
    assert EncoderSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec
    save_file({"linear.weight": np.ones((48, 32), "f4")}, tmp_path / "1_Dense/model.safetensors")
    with pytest.raises(InvalidArgument, match="not the one this index was built with"):
        locate(spec)
