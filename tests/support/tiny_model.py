"""A tiny ColBERT checkpoint with random weights, for tests that need a model but not a good one."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import BertWordPieceTokenizer, Tokenizer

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


def write_tiny_pylate(folder, *, dense=((48, False, False),), **settings) -> Path:
    """Writes PyLate's format. `dense` is (outputs, bias, residual) for each Dense module."""
    folder = write_tiny_model(folder, architectures=["BertModel"])
    weights = _backbone_alone(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["[Q] ", "[D] "])
    tokenizer.save(str(folder / "tokenizer.json"))
    rng = np.random.default_rng(1)
    words = "embeddings.word_embeddings.weight"
    weights[words] = np.vstack([weights[words], rng.normal(size=(2, 32))], dtype=np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    change_json(folder / "config.json", vocab_size=len(weights[words]))
    change_json(folder / "config_sentence_transformers.json", **settings)
    change_json(folder / "sentence_bert_config.json", max_seq_length=179, do_lower_case=False)
    modules, inputs = [{"path": "", "type": "sentence_transformers.models.Transformer"}], 32
    for number, (outputs, bias, residual) in enumerate(dense, 1):
        module = folder / f"{number}_Dense"
        module.mkdir(exist_ok=True)
        shapes = {"linear.weight": (outputs, inputs)}
        shapes |= {"linear.bias": outputs} if bias else {}
        shapes |= {"residual.weight": (outputs, inputs)} if residual and outputs != inputs else {}
        tensors = {name: rng.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}
        save_file(tensors, module / "model.safetensors")
        change_json(
            module / "config.json",
            in_features=inputs,
            out_features=outputs,
            bias=bias,
            use_residual=residual,
            activation_function="torch.nn.modules.linear.Identity",
        )
        modules.append({"path": module.name, "type": "pylate.models.Dense.Dense"})
        inputs = outputs
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def write_tiny_modernbert(folder, **settings) -> Path:
    """Writes PyLate's format. `settings` are those of ModernBertConfig."""
    import torch
    import transformers

    size = transformers.AutoConfig.from_pretrained(write_tiny_pylate(folder)).vocab_size
    shape = {"hidden_size": 32, "intermediate_size": 37, "num_attention_heads": 2}
    special = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(
        vocab_size=size, num_hidden_layers=4, **settings, **shape, **special
    )
    torch.manual_seed(0)
    model = transformers.ModernBertModel(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, float(weight.ndim == 1), 0.2)
    model.save_pretrained(folder)
    return Path(folder)


def write_tiny_encoder(folder, *, labels=0) -> Path:
    """A plain BERT with no projection, or with `labels` a cross-encoder."""
    architecture = "BertForSequenceClassification" if labels else "BertModel"
    folder = write_tiny_model(folder, architectures=[architecture], num_labels=labels or 2)
    weights = _backbone_alone(folder)
    if labels:
        rng = np.random.default_rng(2)
        weights = {f"bert.{name}": values for name, values in weights.items()}
        for name, outputs in [("bert.pooler.dense", 32), ("classifier", labels)]:
            weights[f"{name}.weight"] = rng.normal(0, 0.5, (outputs, 32)).astype(np.float32)
            weights[f"{name}.bias"] = np.zeros(outputs, np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def change_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def _backbone_alone(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["linear.weight"]
    return {name.removeprefix("bert."): values for name, values in weights.items()}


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
