"""Times `latefleet build` and `latefleet train`, as a user runs them."""

import json
import math
import subprocess
from pathlib import Path
from typing import Any

from bench.server import COMMAND

from latefleet.encoder.checkpoint import resolve
from latefleet.index.verification import verify_index

from .inputs import model_of, read_corpus, write_lines
from .parts import Figures, Setup

_TRAINING_STEPS, _TRAINING_DOCUMENTS = 2, 1000


def build_from_text(setup: Setup) -> Figures:
    figures = build(setup, setup.folder / "corpus.jsonl", setup.folder / "index")
    figures["checks"]["complete"] = figures["documents"] == setup.documents
    return figures


def build(setup: Setup, corpus: Path, index: Path, *flags: object) -> Figures:
    report = _run(setup, "build", corpus, "--index", index, "--model", model_of(setup), *flags)
    encoding = sum(seconds for name, seconds in report["stages"].items() if "Encoding" in name)
    shown = ("documents", "vectors", "reconstruction_error", "sampled_recall", "stages")
    return {name: report[name] for name in shown} | {
        "build_s": report["seconds"],
        "vectors_a_second": report["vectors"] / report["seconds"],
        "vectors_a_second_while_encoding": report["vectors"] / encoding,
        "checks": {"undamaged": not verify_index(str(index)).damaged},
    }


def train(setup: Setup) -> Figures:
    documents = read_corpus(setup, _TRAINING_DOCUMENTS)
    corpus, model = write_lines(setup.folder / "few.jsonl", documents), setup.folder / "trained"
    judged = range(min(setup.queries, len(documents)))
    (qrels := setup.folder / "qrels.txt").write_text("".join(f"q{n} 0 {n} 1\n" for n in judged))
    data = ["--corpus", corpus, "--queries", setup.folder / "queries.jsonl", "--qrels", qrels]
    base = model_of(setup)
    report = _run(setup, "train", "--base", base, *data, "--steps", _TRAINING_STEPS, "--out", model)
    steps = json.loads((model / "training.json").read_text())["log"][1:]
    return {
        "train_s": report["seconds"],
        "losses": (losses := [step["loss"] for step in steps]),
        "checks": {
            "finite": len(losses) == _TRAINING_STEPS and all(map(math.isfinite, losses)),
            "has_gradients": all(step["gradient_norm"] > 0 for step in steps),
            "loads": resolve(model).dim == resolve(base).dim,
        },
    }


def _run(setup: Setup, *arguments: object) -> dict[str, Any]:
    command = [*COMMAND, *map(str, arguments), "--device", setup.device, "--json"]
    return json.loads(subprocess.check_output(command))
