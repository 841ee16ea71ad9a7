"""Compares latefleet's vectors with PyLate's, on checkpoints that PyLate itself saves.

    python scripts/compare_with_pylate.py PYLATE_PYTHON [CHECKPOINT...]

PYLATE_PYTHON is the interpreter of an environment that has PyLate, whose pins conflict with ours.
It makes a small model with random weights for each convention. Each CHECKPOINT, such as one that
`latefleet train` wrote, is compared too. The exit status is 1 if any cosine is below 0.999.
"""

import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LEAST_COSINE = 0.999
QUERIES = [
    "when does water boil?",
    "  Café ÉCLAIR, İstanbul and ΟΔΟΣ 🌊\n",
    "river " * 70,
]
DOCUMENTS = [
    "Water boils at 100 °C (212 °F), at sea level; the river doesn't.",
    "\n The TOLL bridge: naïve café owners… 日本語 🌊 ",
    "",
    "the river and the bridge, " * 80,
]
# Arguments of pylate.models.ColBERT. `dense` is (outputs, bias, residual) for each module.
CONVENTIONS = {
    "defaults": {},
    "48 dimensions": {"embedding_size": 48},
    "96 dimensions, bias": {"embedding_size": 96, "bias": True},
    "two Dense modules": {"dense": [(80, True, False), (48, False, False)]},
    "residual Dense modules": {"dense": [(64, True, True), (96, False, True)]},
    "no expansion": {"do_query_expansion": False},
    "attended expansion": {"attend_to_expansion_tokens": True},
    "own prefixes": {"query_prefix": "<Query>", "document_prefix": "[Passage] "},
    "vocabulary prefixes": {"query_prefix": "[unused0]", "document_prefix": "[unused1]"},
    "no prefixes": {"query_prefix": "", "document_prefix": ""},
    "own skip list": {"skiplist_words": ["the", ",", "not-in-the-vocabulary"]},
    "no skip list": {"skiplist_words": []},
    "own lengths": {"query_length": 48, "document_length": 40},
    "lower case": {"lowercase": True},
}


def write_backbone(folder: Path, architecture: str) -> None:
    import tokenizers
    import transformers

    roles = ("pad", "unk", "cls", "sep", "mask")
    special = {f"{role}_token": f"[{role.upper()}]" for role in roles}
    reserved = [*special.values(), "[unused0]", "[unused1]"]
    if architecture == "bert":
        trained = tokenizers.BertWordPieceTokenizer()
        texts = [string.printable, *(text.encode("ascii", "ignore").decode() for text in DOCUMENTS)]
        trained.train_from_iterator(texts, 400, 1, special_tokens=reserved, show_progress=False)
        tokenizer = transformers.BertTokenizer(trained.get_vocab())
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(DOCUMENTS, 400, 1, False, reserved)
        frame = [(token, trained.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
        trained.post_processor = tokenizers.processors.TemplateProcessing(
            single="[CLS] $A [SEP]", special_tokens=frame
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=trained._tokenizer,
            model_input_names=["input_ids", "attention_mask"],
            **special,
        )
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=2,
        num_hidden_layers=3,
        max_position_embeddings=512,
        initializer_range=0.1,  # so that context matters
        local_attention=16,
        **{f"{role}_token_id": reserved.index("[PAD]") for role in ("pad", "bos", "eos")},
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_with_pylate(backbone: Path, folder: Path, dense=(), lowercase=False, **settings) -> None:
    from pylate import models

    model = models.ColBERT(str(backbone), device="cpu", **settings)
    model[0].do_lower_case = lowercase
    if dense:
        modules, inputs = [model[0]], model[0].get_word_embedding_dimension()
        for outputs, bias, residual in dense:
            modules.append(models.Dense(inputs, outputs, bias, use_residual=residual))
            inputs = outputs
        model = models.ColBERT(modules=modules, device="cpu")
    model.save(str(folder), create_model_card=False)


def encode_with_pylate(work: Path, given: list[str]) -> None:
    import torch
    from pylate import models

    torch.manual_seed(0)
    checkpoints = {name: name for name in given}
    for architecture in ("bert", "modernbert"):
        write_backbone(work / architecture, architecture)
        for name, settings in CONVENTIONS.items():
            folder = work / f"{architecture}, {name}"
            save_with_pylate(work / architecture, folder, **settings)
            checkpoints[folder.name] = str(folder)
    cases = []
    for number, (name, checkpoint) in enumerate(checkpoints.items()):
        model = models.ColBERT(checkpoint, device="cpu")
        vectors = model.encode(QUERIES, is_query=True) + model.encode(DOCUMENTS, is_query=False)
        np.savez(work / f"{number}.npz", *vectors)
        cases.append([name, checkpoint, model.query_length, model.document_length])
    (work / "cases.json").write_text(json.dumps(cases))


def least_cosine(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    if [vectors.shape for vectors in ours] != [vectors.shape for vectors in theirs]:
        return -1.0
    return float((np.concatenate(ours) * np.concatenate(theirs)).sum(axis=1).min())


def compare(pylate_python: str, given: list[str]) -> bool:
    from latefleet.encoder.checkpoint import resolve
    from latefleet.encoder.encoder import Encoder

    matched = True
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        subprocess.run([pylate_python, __file__, "--in-pylate", work, *given], check=True)
        cases = json.loads((work / "cases.json").read_text())
        for number, (name, checkpoint, query_length, document_length) in enumerate(cases):
            encoder = Encoder(resolve(checkpoint))
            # PyLate cuts a long text, which latefleet does only if asked.
            ours = encoder.encode_queries(QUERIES[:1])
            ours += encoder.encode_queries(QUERIES[1:], query_length)
            ours += encoder.encode_documents(DOCUMENTS[:1], keep_unreadable=True)
            ours += encoder.encode_documents(DOCUMENTS[1:], document_length, keep_unreadable=True)
            cosine = least_cosine(ours, list(np.load(work / f"{number}.npz").values()))
            print(f"{cosine:.6f}  {encoder.precision:5}  {name}")
            matched &= cosine >= LEAST_COSINE
    return matched


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    if sys.argv[1] == "--in-pylate":
        encode_with_pylate(Path(sys.argv[2]), sys.argv[3:])
    else:
        sys.exit(0 if compare(sys.argv[1], sys.argv[2:]) else 1)
