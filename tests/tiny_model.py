"""A tiny ColBERT checkpoint with random weights, for tests that need a model but not a good one."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import BertWordPieceTokenizer

SPECIAL = ["[PAD]", "[unused0]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = "the of and a to in is for on with river bridge toll upload part error search index water"


def write_tiny_model(
    folder, *, seed=0, dim=32, hidden=32, heads=2, layers=2, max_tokens=128, **config
) -> Path:
    """Writes colbert-ai's format. Words outside WORDS are spelled out, one token a letter."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    letters = string.ascii_lowercase + string.digits
    pieces = [*SPECIAL, *string.punctuation, *letters, *(f"##{c}" for c in letters), *WORDS.split()]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    BertWordPieceTokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    config = {
        "architectures": ["HF_ColBERT"],
        "model_type": "bert",
        "vocab_size": len(vocabulary),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "intermediate_size": 2 * hidden,
        "max_position_embeddings": max_tokens,
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
    } | config
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_random_weights(config, dim, seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def _random_weights(config, dim, seed):
    rng = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    weights = {"linear.weight": rng.normal(0, hidden**-0.5, (dim, hidden))}

    def linear(name, outputs, inputs, gain=1.0):
        weights[f"{name}.weight"] = rng.normal(0, gain * inputs**-0.5, (outputs, inputs))
        weights[f"{name}.bias"] = rng.normal(0, 0.05, outputs)

    def norm(name):
        weights[f"{name}.LayerNorm.weight"] = rng.normal(1, 0.1, hidden)
        weights[f"{name}.LayerNorm.bias"] = rng.normal(0, 0.05, hidden)

    # A token's own embedding dominates, so that texts which share words score well together.
    for table, rows, spread in [
        ("word", config["vocab_size"], 1.0),
        ("position", config["max_position_embeddings"], 0.2),
        ("token_type", config["type_vocab_size"], 0.1),
    ]:
        weights[f"bert.embeddings.{table}_embeddings.weight"] = rng.normal(
            0, spread, (rows, hidden)
        )
    norm("bert.embeddings")
    for number in range(config["num_hidden_layers"]):
        layer = f"bert.encoder.layer.{number}"
        for part in ("query", "key", "value"):
            linear(f"{layer}.attention.self.{part}", hidden, hidden)
        linear(f"{layer}.attention.output.dense", hidden, hidden, gain=0.4)
        norm(f"{layer}.attention.output")
        linear(f"{layer}.intermediate.dense", inner, hidden)
        linear(f"{layer}.output.dense", hidden, inner, gain=0.4)
        norm(f"{layer}.output")
    return {name: values.astype(np.float32) for name, values in weights.items()}
