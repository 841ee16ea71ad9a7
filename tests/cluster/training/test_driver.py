"""Whole runs, with the one worker in this process."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from cluster.runtime.progress import Progress
from cluster.training.examples import Examples
from cluster.training.judgments import Judgments
from cluster.training.settings import Recipe
from latefleet.api.errors import InvalidArgument
from latefleet.encoder.checkpoint import TRUST_VARIABLE, resolve
from latefleet.encoder.encoder import Encoder
from latefleet.index.manifest import WORK
from tests.support.builds import build
from tests.support.stored_indexes import files_of
from tests.support.tiny_model import (
    change_json,
    write_tiny_encoder,
    write_tiny_model,
    write_tiny_pylate,
)

pytestmark = pytest.mark.training

QUERIES = ["river toll?", "the " * 40]
DOCUMENTS = ["The bridge, and [SEP] the water.", "", "river " * 30, "river \N{SLICE OF PIZZA}"]


def log_of(model):
    return json.loads((model / "training.json").read_text())["log"]


def stopping(plan, resources):
    raise KeyboardInterrupt


def interrupt(monkeypatch, function, call):
    """Makes a function of the loop raise at its nth call."""
    from cluster.training import loop

    original, calls = getattr(loop, function), iter(range(1, 999))

    def counted(*arguments, **named):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments, **named)

    monkeypatch.setattr(loop, function, counted)


@pytest.mark.parametrize("has_teacher", [True, False])
def test_training_lowers_the_loss_and_reports_validation(task, trained, tmp_path, has_teacher):
    if not has_teacher:
        replace(task, teacher=None).train(tmp_path)
    log = log_of(trained if has_teacher else tmp_path)
    losses = [entry["loss"] for entry in log[1:]]
    assert np.mean(losses[-9:]) < 0.7 * np.mean(losses[:9])
    assert [entry["step"] for entry in log if "nDCG@10" in entry] == [0, 10, 20, 30, 40]


def test_a_resumed_run_gives_the_same_files(task, trained, tmp_path, monkeypatch, capsys):
    interrupt(monkeypatch, "batch_loss", 18)
    with pytest.raises(KeyboardInterrupt):
        task.train(tmp_path)
    with pytest.raises(InvalidArgument, match=r"--learning-rate was 0\.002 and is now 0\.1"):
        task.train(tmp_path, learning_rate=0.1)
    capsys.readouterr()
    assert task.train(tmp_path).resumed
    shown = capsys.readouterr().err
    assert "Step 20:" in shown
    assert not any(done in shown for done in ("Mining", "Scoring", "Step 10:"))
    assert files_of(tmp_path) == files_of(trained)


@pytest.mark.parametrize("change", [{"dense": [(48, True, False)]}, {"query_length": 16}])
def test_a_base_with_another_projection_or_convention_is_not_resumed(task, tmp_path, change):
    task = replace(task, base=write_tiny_pylate(tmp_path / "base"))
    with pytest.raises(KeyboardInterrupt):
        task.train(tmp_path / "out", stopping)
    write_tiny_pylate(task.base, **change)
    with pytest.raises(InvalidArgument, match="--base was"):
        task.train(tmp_path / "out", lambda *_: pytest.fail("it resumed"))


def test_a_resume_that_is_refused_keeps_the_work(task, tmp_path, monkeypatch):
    base = write_tiny_encoder(tmp_path / "base")
    change_json(base / "config.json", auto_map={"AutoModel": "own.Own"})
    (base / "own.py").write_text("from transformers import BertModel\nclass Own(BertModel): ...\n")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    train = partial(replace(task, base=base).train, tmp_path / "out", steps=1)
    with monkeypatch.context() as trusting, pytest.raises(KeyboardInterrupt):
        trusting.setenv(TRUST_VARIABLE, "1")
        train(stopping)
    with pytest.raises(InvalidArgument, match=TRUST_VARIABLE):
        train()
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    assert train().resumed


def test_the_teachers_scores_resume_and_are_its_own(task, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr("cluster.training.teacher._EXAMPLES_PER_ROUND", 10)
    for function, call in [("append_event", 2), ("Student", 1)]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, function, call)
            task.train(tmp_path)
        scores = np.load(tmp_path / ".training" / "teacher.npy")
        assert (len(scores) == 10) == (function == "append_event")
    examples = Examples(tmp_path / ".training")
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.teacher)
    teacher = transformers.AutoModelForSequenceClassification.from_pretrained(task.teacher)
    for number, way in np.ndindex(len(examples), 3):
        pair = examples[number]["query"], examples.text(examples[number]["documents"][way])
        expected = teacher(**tokenizer(*pair, return_tensors="pt")).logits.item()
        assert scores[number, way] == pytest.approx(expected, abs=1e-3)


def test_no_negative_is_relevant_and_no_validation_query_is_trained_on(task, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        task.train(tmp_path, stopping)
    examples = Examples(tmp_path / ".training")
    training = [examples[number] for number in range(len(examples))]
    for each in training:
        assert np.isin(each["documents"], each["relevant"]).tolist() == [True, False, False]
    assert len(training) + sum(len(each["relevant"]) for each in examples.validation) == 33
    assert not {each["query"] for each in training} & {v["query"] for v in examples.validation}
    assert sorted(examples.batch(1, len(examples), seed=0)) == list(range(len(examples)))


def test_a_validation_query_is_not_trained_on_under_another_id(task, tmp_path):
    path = tmp_path / "queries.tsv"
    path.write_text("".join(f"q{n}\t{('toll ', 'Toll  ')[n % 2]}{n // 2}\n" for n in range(25)))
    read = partial(Judgments.read, replace(task.data, queries=path), task.recipe, Progress())
    judgments = read()
    held = {int(query[1:]) // 2 for query in judgments.validation}
    assert {int(query[1:]) // 2 for query, _ in judgments.training} == set(range(13)) - held
    path.write_text("".join(f"q{n}\ttoll\n" for n in range(25)))
    with pytest.raises(InvalidArgument, match="leaves none"):
        read()


def test_an_unfinished_build_is_not_replaced_by_an_index_of_negatives(task, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.training.driver.build_index", lambda *_, **__: pytest.fail())
    (tmp_path / "index" / WORK).mkdir(parents=True)
    named = replace(task, data=replace(task.data, negatives_index=tmp_path / "index"))
    with pytest.raises(InvalidArgument, match="unfinished build"):
        named.train(tmp_path / "out", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_a_named_index_is_built_once_and_outlives_its_run(task, tmp_path, monkeypatch):
    built = []

    def build_here(paths, index, model, truncate, **_):
        built.append(build(paths, index, model=model, truncate=truncate))

    monkeypatch.setattr("cluster.training.driver.build_index", build_here)
    named = replace(task, data=replace(task.data, negatives_index=tmp_path / "index"))
    for seed in (0, 1):
        named.train(tmp_path / "out", overwrite=True, steps=1, seed=seed)
    assert [report.model for report in built] == [str(tmp_path / "index.model")]
    replace(task, data=replace(task.data, negatives_index=None)).train(tmp_path / "own", steps=1)
    assert len(built) == 2
    assert not (tmp_path / "own" / ".training").exists()


def test_training_scores_as_serving_does(trained):
    from cluster.training.process_group import ProcessGroup
    from cluster.training.student import Student

    encoder, student = Encoder(resolve(trained)), Student(resolve(trained), ProcessGroup())
    documents = encoder.encode_documents(DOCUMENTS)
    served = [
        [(query @ document.T).max(axis=1).sum() if len(document) else 0 for document in documents]
        for query in encoder.encode_queries(QUERIES)
    ]
    tokenizer = student.tokenizer
    scores = student(
        [tokenizer.query(text) for text in QUERIES],
        [student.window(text) for text in DOCUMENTS],
    )
    np.testing.assert_allclose(scores.detach(), served, atol=0.01)


@pytest.mark.parametrize(
    "write",
    [
        write_tiny_model,
        partial(
            write_tiny_pylate, dense=[(64, True, True), (48, False, False)], document_length=20
        ),
        partial(write_tiny_pylate, do_query_expansion=False, query_prefix="", skiplist_words=[]),
    ],
)
def test_step_0_of_a_checkpoint_gives_its_vectors(task, tmp_path, write):
    replace(task, base=write(tmp_path / "base"), data=None).train(tmp_path / "out", steps=0)
    ours, theirs = (
        np.concatenate(encoder.encode_queries(QUERIES) + encoder.encode_documents(DOCUMENTS))
        for encoder in (Encoder(resolve(tmp_path / name)) for name in ("out", "base"))
    )
    np.testing.assert_array_equal(ours, theirs)


def test_only_a_model_trained_here_is_replaced_and_only_if_asked(task, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    with pytest.raises(InvalidArgument, match="--overwrite"):
        task.train(out, steps=0)
    with pytest.raises(InvalidArgument, match="would overwrite --base"):
        replace(task, base=out).train(out, overwrite=True)
    with pytest.raises(InvalidArgument, match="holds other files"):
        task.train(tmp_path, overwrite=True, steps=0)
    task.train(out, overwrite=True, steps=0, dim=16)
    assert resolve(out).dim == 16


@pytest.mark.parametrize(
    "content", ['[{"query": "toll"}]', '{"query": "toll"}\n' * 2, '{"log": 1}']
)
def test_a_users_own_training_json_is_not_taken_for_a_model(task, tmp_path, content):
    (tmp_path / "training.json").write_text(content)
    with pytest.raises(InvalidArgument, match="holds other files"):
        task.train(tmp_path, overwrite=True, steps=0)
    assert (tmp_path / "training.json").read_text() == content


def test_divergence_is_an_error_and_no_model(task, tmp_path):
    with pytest.raises(InvalidArgument, match="diverged at step"):
        task.train(tmp_path, learning_rate=1e30)
    assert [path.name for path in tmp_path.iterdir()] == [".training"]


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"negatives": 40}, "--negatives is 40"),
        ({"validation_queries": 25}, "leaves none"),
        ({"truncate": 129}, "at most 128"),
    ],
)
def test_a_setting_that_the_data_cannot_meet_leaves_nothing(task, tmp_path, recipe, cause):
    with pytest.raises(InvalidArgument, match=cause):
        task.train(tmp_path / "out", **recipe)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("qrels", "q1 0 other 1", "no judged document is in the corpus"),
        ("qrels", "q1 0 d1 0", "score above 0"),
        ("queries", "q1\t" + "river " * 200, "query 'q1'.*203 tokens"),
        ("corpus", "d1\triver", "that the corpus lacks"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(task, tmp_path, file, content, cause):
    path = tmp_path / "input.tsv"
    path.write_text(content)
    data = replace(task.data, **{file: [path] if file == "corpus" else path})
    with pytest.raises(InvalidArgument, match=cause):
        replace(task, data=data).train(tmp_path / "out", validation_queries=0)


@pytest.mark.parametrize(("labels", "cause"), [(0, "must be a cross-encoder"), (3, "gives 3")])
def test_a_teacher_that_cannot_rank_is_refused(task, tmp_path, labels, cause):
    teacher = write_tiny_encoder(tmp_path / "teacher", labels=labels)
    with pytest.raises(InvalidArgument, match=cause):
        replace(task, teacher=teacher).train(tmp_path / "out")


def test_a_teachers_own_code_is_not_passed_over(task, tmp_path):
    teacher = write_tiny_encoder(tmp_path / "teacher", labels=1)
    change_json(teacher / "config.json", auto_map={"AutoModelForSequenceClassification": "a.B"})
    with pytest.raises(InvalidArgument, match=TRUST_VARIABLE):
        replace(task, teacher=teacher).train(tmp_path / "out", steps=1)


@pytest.mark.parametrize("bad", [{"steps": -1}, {"batch_size": 0}, {"temperature": float("nan")}])
def test_a_setting_out_of_range_is_refused_by_its_flag(bad):
    with pytest.raises(InvalidArgument, match="--" + next(iter(bad)).replace("_", "-")):
        Recipe(**bad)
