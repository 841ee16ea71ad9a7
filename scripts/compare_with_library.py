"""Compares latefleet's vectors with another library's, on checkpoints that the library saves.

    python scripts/compare_with_library.py pylate|sentence-transformers PYTHON [CHECKPOINT...]

PYTHON is the interpreter of an environment that has the library, whose pins may conflict with ours.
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

Encoded = tuple[list, int | None, int]  # vectors, and where queries and documents were cut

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
PYLATE = {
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
# Arguments of MultiVectorEncoder and its modules. `tokens` are added to the vocabulary.
SENTENCE_TRANSFORMERS = {
    "defaults": {},
    "markers": {"prompts": {"query": "[Q] ", "document": "[D] "}, "tokens": ["[Q] ", "[D] "]},
    "markers, then a space": {
        "prompts": {"query": "[unused0] ", "document": "[unused1] "},
        "tokens": ["[unused0]", "[unused1]"],
    },
    "prompts of words": {"prompts": {"query": "the query: ", "document": "[D] the river:\n"}},
    "a query prompt alone": {"prompts": {"query": "query: "}},
    "fixed expansion": {"query_expansion": {"strategy": "fixed", "length": 32}},
    "own expansion": {
        "query_expansion": {"strategy": "min", "length": 24, "attend": True, "token": "[PAD]"}
    },
    "skip list": {"skip": (["the", ",", "not-in-the-vocabulary"], ["document"])},
    "skip list for queries": {"skip": (["?", "w", ","], ["query", "document"])},
    "own lengths": {"query_length": 48, "document_length": 40},
    "lower case": {"do_lower_case": True},
    "no Dense module": {"dense": []},
    "residual Dense modules": {"dense": [(64, True, True), (96, False, True)]},
    "cut dimensions": {"truncate_dim": 48},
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


def encode_with_pylate(checkpoint: str) -> Encoded:
    from pylate import models

    model = models.ColBERT(checkpoint, device="cpu")
    vectors = model.encode(QUERIES, is_query=True) + model.encode(DOCUMENTS, is_query=False)
    return vectors, model.query_length, model.document_length


def save_with_sentence_transformers(
    backbone: Path,
    folder: Path,
    dense=((128, False, False),),
    skip=([], None),
    tokens=(),
    prompts=None,
    truncate_dim=None,
    **settings,
) -> None:
    from sentence_transformers import MultiVectorEncoder
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    first = Transformer(str(backbone), **settings)
    first.tokenizer.add_tokens(list(tokens), special_tokens=True)
    first.model.resize_token_embeddings(len(first.tokenizer), mean_resizing=False)
    modules, inputs = [first], first.get_embedding_dimension()
    on_tokens = {"module_input_name": "token_embeddings"}
    for outputs, bias, residual in dense:
        modules.append(Dense(inputs, outputs, bias, None, use_residual=residual, **on_tokens))
        inputs = outputs
    modules += [MultiVectorMask(skip[0], skiplist_tasks=skip[1]), Normalize(**on_tokens)]
    model = MultiVectorEncoder(modules=modules, prompts=prompts, truncate_dim=truncate_dim)
    model.save(str(folder), create_model_card=False)


def encode_with_sentence_transformers(checkpoint: str) -> Encoded:
    from sentence_transformers import MultiVectorEncoder

    model = MultiVectorEncoder(checkpoint, device="cpu")
    vectors = [*model.encode_query(QUERIES), *model.encode_document(DOCUMENTS)]
    expansion = model[0].query_expansion or {}
    cut = expansion["length"] if expansion.get("strategy") == "fixed" else model[0].query_length
    return vectors, cut, model[0].document_length or model.max_seq_length


LIBRARIES = {
    "pylate": (PYLATE, save_with_pylate, encode_with_pylate),
    "sentence-transformers": (
        SENTENCE_TRANSFORMERS,
        save_with_sentence_transformers,
        encode_with_sentence_transformers,
    ),
}


def encode_with(library: str, work: Path, given: list[str]) -> None:
    import torch

    torch.manual_seed(0)
    conventions, save, encode = LIBRARIES[library]
    checkpoints = {name: name for name in given}
    for architecture in ("bert", "modernbert"):
        write_backbone(work / architecture, architecture)
        for name, settings in conventions.items():
            folder = work / f"{architecture}, {name}"
            save(work / architecture, folder, **settings)
            checkpoints[folder.name] = str(folder)
    cases = []
    for number, (name, checkpoint) in enumerate(checkpoints.items()):
        vectors, *lengths = encode(checkpoint)
        np.savez(work / f"{number}.npz", *vectors)
        cases.append([name, checkpoint, *lengths])
    (work / "cases.json").write_text(json.dumps(cases))


def least_cosine(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    if [vectors.shape for vectors in ours] != [vectors.shape for vectors in theirs]:
        return -1.0
    return float((np.concatenate(ours) * np.concatenate(theirs)).sum(axis=1).min())


def compare(library: str, python: str, given: list[str]) -> bool:
    from latefleet.encoder.checkpoint import resolve
    from latefleet.encoder.encoder import Encoder

    matched = True
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        subprocess.run([python, __file__, "--encode", library, work, *given], check=True)
        cases = json.loads((work / "cases.json").read_text())
        for number, (name, checkpoint, query_length, document_length) in enumerate(cases):
            encoder = Encoder(resolve(checkpoint))
            # The libraries cut a long text, which latefleet does only if asked.
            ours = encoder.encode_queries(QUERIES[:1])
            ours += encoder.encode_queries(QUERIES[1:], query_length)
            ours += encoder.encode_documents(DOCUMENTS[:1], keep_unreadable=True)
            ours += encoder.encode_documents(DOCUMENTS[1:], document_length, keep_unreadable=True)
            cosine = least_cosine(ours, list(np.load(work / f"{number}.npz").values()))
            print(f"{cosine:.6f}  {encoder.precision:5}  {name}")
            matched &= cosine >= LEAST_COSINE
    return matched


if __name__ == "__main__":
    if sys.argv[1:2] == ["--encode"]:
        encode_with(sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
    elif len(sys.argv) < 3 or sys.argv[1] not in LIBRARIES:
        sys.exit(__doc__)
    else:
        sys.exit(0 if compare(sys.argv[1], sys.argv[2], sys.argv[3:]) else 1)
