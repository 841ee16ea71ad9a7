"""sentence-transformers' format. scripts/compare_with_library.py runs that library itself."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import locate, resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.tokenization import Tokenizer
from tests.support.tiny_model import change_json, write_tiny_pylate

SETTINGS, BACKBONE = "config_sentence_transformers.json", "sentence_bert_config.json"
MASK, NORMALIZE = "2_MultiVectorMask/config.json", "3_Normalize/config.json"
MODULES = {
    "": "base.modules.transformer.Transformer",
    "1_Dense": "base.modules.dense.Dense",
    "2_MultiVectorMask": "multi_vector_encoder.modules.multi_vector_mask.MultiVectorMask",
    "3_Normalize": "base.modules.normalize.Normalize",
}


def write(folder, changes=None, modules=MODULES):
    """With markers "[Q] " and "[D] ", unless `changes` to its files say otherwise."""
    write_tiny_pylate(folder)
    listed = [{"path": at, "type": f"sentence_transformers.{kind}"} for at, kind in modules.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    files = {
        SETTINGS: {
            "model_type": "MultiVectorEncoder",
            "prompts": {"query": "[Q] ", "document": "[D] "},
        },
        BACKBONE: {"transformer_task": "feature-extraction"},
        MASK: {"skiplist_words": [], "skiplist_tasks": ["document"], "keep_only_token_ids": None},
        NORMALIZE: {"module_input_name": "token_embeddings"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content | (changes or {}).get(name, {})))
    # As sentence-transformers registers markers: otherwise lower case would hide them.
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[Q] ", "[D] "])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_it_gives_the_vectors_of_the_same_model_in_pylates_format(tmp_path):
    changes = {
        BACKBONE: {"query_expansion": {"strategy": "fixed", "length": 32, "token": None}},
        MASK: {"skiplist_words": [",", "[", "]"]},
    }
    ours = Encoder(resolve(write(tmp_path / "a", changes)))
    theirs = Encoder(resolve(write_tiny_pylate(tmp_path / "b")))
    for encode in (Encoder.encode_queries, Encoder.encode_documents):
        np.testing.assert_array_equal(*(encode(each, ["toll, [Q] a"]) for each in (ours, theirs)))
    assert EncoderSpec.from_json(json.loads(json.dumps(ours.spec.to_json()))) == ours.spec


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({}, "[CLS]|[Q] |river|?|[SEP]"),
        ({SETTINGS: {"prompts": {"query": "search for: "}}}, "[CLS]|search|for|:|river|?|[SEP]"),
        ({SETTINGS: {"prompts": {}}}, "[CLS]|river|?|[SEP]"),
        (
            {BACKBONE: {"query_expansion": {"strategy": "min", "length": 6, "token": "[PAD]"}}},
            "[CLS]|[Q] |river|?|[SEP]|[PAD]",
        ),
        ({MASK: {"skiplist_words": ["?"], "skiplist_tasks": ["query"]}}, "[CLS]|[Q] |river|[SEP]"),
    ],
)
def test_a_query_follows_the_checkpoints_settings(tmp_path, changes, tokens):
    encoder = Encoder(resolve(write(tmp_path, changes)))
    assert encoder.tokenizer.query_tokens("river?") == tokens.split("|")
    assert len(encoder.encode_queries(["river?"])[0]) == len(tokens.split("|"))


def test_a_prompt_starts_every_passage_and_counts_towards_its_length(tmp_path):
    changes = {
        SETTINGS: {"prompts": {"document": "the index: "}},
        BACKBONE: {"document_length": 20},
    }
    tokenizer = Tokenizer(resolve(write(tmp_path, changes)))
    windows, passages = tokenizer.split("river " * 50)
    assert len({tuple(window.ids[:4]) for window in windows}) == 1
    assert len({*tokenizer.document_spans("river " * 50, passages=passages)} - {None}) == 50
    assert max(len(window.ids) for window in windows) == 20
    with pytest.raises(InvalidArgument, match="truncate must be a whole number from 6"):
        tokenizer.split("river", truncate=5)


def test_a_prompts_last_space_joins_the_first_word_and_moves_no_span(tmp_path):
    write(tmp_path, {SETTINGS: {"prompts": {"document": "a "}}})
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["a toll river"], 300, 1, False, ["[CLS]", "[SEP]"])
    trained.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    trained.save(str(tmp_path / "tokenizer.json"))
    change_json(tmp_path / "config.json", vocab_size=300)
    tokenizer = Tokenizer(resolve(tmp_path))
    assert tokenizer.document("toll river")[0].ids.tolist() == trained.encode("a toll river").ids
    assert tokenizer.document_spans("toll river") == [None, None, (0, 4), (5, 10), None]


def test_the_projection_may_be_cut_or_absent(tmp_path):
    assert resolve(write(tmp_path, {SETTINGS: {"truncate_dim": 16}})).dim == 16
    modules = {at: kind for at, kind in MODULES.items() if at != "1_Dense"}
    assert resolve(write(tmp_path, modules=modules)).dim == 32


def test_training_saves_it_with_the_same_conventions(tmp_path):
    from cluster.training.process_group import ProcessGroup
    from cluster.training.student import Student

    changes = {SETTINGS: {"prompts": {"query": "search: "}}, MASK: {"skiplist_words": ["the"]}}
    base = resolve(write(tmp_path / "base", changes))
    Student(base, ProcessGroup()).save(tmp_path / "saved")
    saved = resolve(tmp_path / "saved")
    assert replace(saved, name=base.name, fingerprint=base.fingerprint) == base
    np.testing.assert_array_equal(*(locate(spec).projection().weight for spec in (base, saved)))


@pytest.mark.parametrize(
    ("file", "setting", "value"),
    [
        (SETTINGS, "prompts", ["query: "]),
        (SETTINGS, "truncate_dim", 0),
        (BACKBONE, "processing_kwargs", {"text": {"max_length": 8}}),
        (BACKBONE, "transformer_task", "retrieval"),
        (MASK, "keep_only_token_ids", [7]),
        (NORMALIZE, "module_input_name", "sentence_embedding"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(tmp_path, file, setting, value):
    with pytest.raises(InvalidArgument, match=f"sets {setting} to .* in {file}"):
        resolve(write(tmp_path, {file: {setting: value}}))


def test_a_model_that_does_not_normalize_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="sets the modules to"):
        resolve(write(tmp_path, modules=dict(list(MODULES.items())[:3])))


def test_a_prompt_that_merges_with_the_text_is_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="runs into a text's first word"):
        Tokenizer(resolve(write(tmp_path, {SETTINGS: {"prompts": {"query": "search"}}})))
