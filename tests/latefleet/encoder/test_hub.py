"""Hub models, in a cache of the test's own and with no connection."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load_file

from latefleet.api.errors import InvalidArgument, Unavailable
from latefleet.encoder.checkpoint import TRUST_VARIABLE, locate, resolve
from latefleet.encoder.encoder import Encoder
from tests.support.tiny_model import write_tiny_model

FIRST, SECOND = "a" * 40, "b" * 40
CODE = """from transformers import BertModel
class Scaled(BertModel):
    def forward(self, **inputs):
        return [{} * super().forward(**inputs)[0]]
"""


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Makes the folder of a repository's commit, which becomes its main branch."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def make(name, commit=FIRST):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        (folder := repository / "snapshots" / commit).mkdir(parents=True)
        return folder

    return make


def answer_with(monkeypatch, status):
    error = errors.LocalEntryNotFoundError("not cached")
    error.__cause__ = errors.HfHubHTTPError(
        "refused", response=Mock(status_code=status, headers={})
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download := Mock(side_effect=error))
    return download


def test_a_model_with_no_metadata_is_used_offline(snapshot, tiny_spec, caplog):
    write_tiny_model(snapshot("some/model"))
    assert resolve("some/model") == replace(tiny_spec, name="some/model", revision=FIRST)
    assert "taken to have no artifact.metadata" in caplog.text


def test_a_failing_hub_does_not_prove_a_file_absent(snapshot, monkeypatch):
    write_tiny_model(snapshot("some/model"))
    answer_with(monkeypatch, 500)
    with pytest.raises(Unavailable, match="not wholly cached"):
        resolve("some/model")


def test_a_mirror_is_asked_once_for_an_absent_file(snapshot, monkeypatch):
    write_tiny_model(snapshot("some/model"))
    download = answer_with(monkeypatch, 404)
    assert resolve("some/model") == resolve("some/model")
    assert download.call_count == 1


def test_torch_weights_alone_are_used_offline_and_stay_pinned(snapshot, tmp_path):
    import torch

    folder = write_tiny_model(snapshot("some/model"))
    aside = shutil.move(folder / "model.safetensors", tmp_path)
    with pytest.raises(Unavailable, match="not wholly cached"):
        resolve("some/model")
    weights = {name: torch.tensor(values) for name, values in load_file(aside).items()}
    torch.save(weights, folder / "pytorch_model.bin")
    spec = resolve("some/model")
    shutil.move(aside, folder)
    assert locate(spec).weights_path.name == "pytorch_model.bin"
    assert locate(resolve("some/model")).weights_path.name == "model.safetensors"


def test_code_in_another_repository_is_pinned(snapshot, monkeypatch, tmp_path, tiny_encoder):
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    write_tiny_model(snapshot("some/model"), auto_map={"AutoModel": "some/code--own.Scaled"})
    (snapshot("some/code") / "own.py").write_text(CODE.format(1))
    pinned = resolve("some/model")
    (snapshot("some/code", SECOND) / "own.py").write_text(CODE.format(-1))
    [plain] = tiny_encoder.encode_queries(["river"])
    for spec, sign in [(pinned, 1), (resolve("some/model"), -1)]:
        [vectors] = Encoder(spec).encode_queries(["river"])
        np.testing.assert_allclose(vectors, sign * plain, atol=0.01)


def test_code_in_several_repositories_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    classes = {"AutoModel": "some/code--own.Model", "AutoConfig": "other/code--own.Config"}
    with pytest.raises(InvalidArgument, match="cannot be pinned"):
        resolve(write_tiny_model(tmp_path, auto_map=classes))
