import json
import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from latefleet.encoder.checkpoint import locate, resolve
from latefleet.encoder.tokenization import Tokenizer
from scripts.gpu_bench import inputs
from scripts.gpu_bench.parts import Setup

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "gpu_benchmark.py"
TRIAL = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
PEERS = {"fast-plaid", "xtr-warp-rs"}  # they need another version of torch
# A module that is None cannot be imported, as if it were not installed.
PROGRAM = """
import runpy, sys
_, hidden, *sys.argv = sys.argv
sys.modules.update({name: None for name in hidden.split() if name not in sys.modules})
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def with_dependencies(*names):
    found, pending = set(), list(names)
    while pending:
        if (name := canonicalize_name(pending.pop())) in found:
            continue
        found.add(name)
        try:
            needs = map(Requirement, requires(name) or [])
        except PackageNotFoundError:
            continue
        pending += [need.name for need in needs if not need.marker or need.marker.evaluate()]
    return found


@pytest.mark.triton
def test_the_benchmark_runs_on_torch_triton_numpy_and_numba_alone():
    allowed = with_dependencies("torch", "triton", "numpy", "numba") | {"latefleet"}
    hidden = {
        module
        for module, owners in packages_distributions().items()
        if not allowed & set(map(canonicalize_name, owners))
    } - sys.stdlib_module_names
    assert {"ray", "zarr", "faiss", "transformers", "grpc", "psutil"} <= hidden
    arguments = ["--vectors", "200", "--tokens", "8", "--queries", "1"]
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, " ".join(hidden), SCRIPT, *arguments],
        env=os.environ | TRIAL,
    )
    report, *others = map(json.loads, output.splitlines())
    assert all("skipped" in other for other in others)
    assert report["checks"] == {"ranked": True, "scores": True}
    assert (report["device"], report["data"]) == ("interpreter", "synthetic")
    assert report["rescore"]["torch_error"] < 0.02
    assert report["query"]["recall@10"] == 1
    assert report["query"]["torch_recall@10"] >= 0.8
    assert len(report["query"]["stages"]) == 5


def test_a_synthetic_query_is_its_documents_words_with_hardly_any_padding(tmp_path):
    setup = Setup(tmp_path, "cpu", 0, 0, 0, 20, 20, 0, None, None, None)
    spec = resolve(inputs.make(setup)["model"])
    tokenizer = Tokenizer(spec, locate(spec, None))
    pairs = zip(inputs.read_queries(setup), inputs.read_corpus(setup, 20), strict=True)
    for query, document in pairs:
        tokens = tokenizer.query_tokens(query)
        assert len(tokens) == 32 and tokens.count("[MASK]") <= 4
        assert all(word in document["text"] for word in query.split())


@pytest.mark.ci
@pytest.mark.ray
def test_the_whole_benchmark_runs_and_checks_its_answers_without_a_gpu():
    run = subprocess.run(
        [sys.executable, SCRIPT], env=os.environ | TRIAL, stdout=subprocess.PIPE, text=True
    )
    reports = {report["part"]: report for report in map(json.loads, run.stdout.splitlines())}
    assert run.returncode == 0, run.stdout
    assert {name for name, report in reports.items() if "skipped" in report} <= PEERS
    assert all(reports[name]["checks"] for name in reports.keys() - PEERS - {"inputs"})
    assert reports["text_build"]["documents"] == 100
    assert reports["scale"]["devices"] == reports["two_shards"]["devices"] == ["cpu", "cpu"]
    assert reports["text_search"]["busy_cores"]["coordinators"]
    assert reports["writes"]["while_compacting"]["searches"] > 0


@pytest.mark.ci
@pytest.mark.ray
def test_a_collection_is_measured_for_each_kind_of_query(tmp_path):
    texts = [" ".join(text.split()[:40]) for text in topics.values()]
    (tmp_path / "help" / "qrels").mkdir(parents=True)
    for name, rows in (("corpus", texts), ("queries", [text[:80] for text in texts])):
        lines = (json.dumps({"_id": str(n), "text": text}) for n, text in enumerate(rows))
        (tmp_path / "help" / f"{name}.jsonl").write_text("\n".join(lines))
    judged = "".join(f"{n}\t{n}\t1\n" for n in range(len(texts)))
    (tmp_path / "help" / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    command = [sys.executable, SCRIPT, "--collection", tmp_path / "help"]
    output = subprocess.check_output(command, env=os.environ | TRIAL)
    _, built, served, recall = map(json.loads, output.splitlines())
    kinds = ["sentences", "keywords", "rare", "misspelled"]
    assert built["documents"] == len(texts)
    assert list(served["text"]) == list(recall["after_deleting"]) == kinds
    assert [row["k"] for row in recall["as_built"]["rare"]] == [1, 10, 100]
    assert recall["deleted_documents"] >= 10
