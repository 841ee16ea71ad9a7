"""The `train` command as users run it, on real Ray."""

import json
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from cluster.training.settings import Resources, flag
from latefleet.api.errors import InvalidArgument
from tests.cluster.build.test_on_ray import running
from tests.support.waiting import eventually

pytestmark = pytest.mark.training


@pytest.mark.ci
@pytest.mark.ray
def test_two_workers_make_the_updates_of_one_and_resume_after_a_kill(task, trained, tmp_path):
    import torch

    data, state = task.data, tmp_path / ".training" / "state.pt"
    options = asdict(task.recipe) | {"base": task.base, "teacher": task.teacher, "out": tmp_path}
    options |= asdict(data) | {"corpus": data.corpus[0]}
    options |= {"workers": 2, "device": "cpu", "precision": "fp32", "checkpoint_seconds": 0}
    arguments = [f"{flag(name)}={value}" for name, value in options.items() if value is not None]

    def steps_saved():
        return len(torch.load(state)["log"]) - 1 if state.exists() else 0

    with running("train", *arguments) as (process, started):
        eventually(lambda: process.poll() is not None or steps_saved() >= 10, 200)
        assert process.poll() is None, process.stderr.read()
        listeners = []
        for each in started():
            with suppress(psutil.NoSuchProcess):
                listeners += [c.laddr.ip for c in each.net_connections() if c.status == "LISTEN"]
        process.kill()  # and leaving the block kills all that it started
    assert listeners
    assert set(listeners) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    assert steps_saved() >= 10
    assert task.train(tmp_path).resumed
    two, one = (json.loads((out / "training.json").read_text()) for out in (tmp_path, trained))
    for ours, theirs in zip(two["log"], one["log"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)  # the loss, the gradient's norm and nDCG
    for name in ("model.safetensors", "1_Dense/model.safetensors"):
        for tensor, values in load_file(trained / name).items():
            # The gradient of a key's bias is only rounding, which Adam scales up.
            if not tensor.endswith("key.bias"):
                np.testing.assert_allclose(load_file(tmp_path / name)[tensor], values, atol=1e-4)


@pytest.mark.parametrize(
    ("nodes", "resources", "scaling"),
    [
        ([{"CPU": 64}], {}, (1, 16, False)),
        ([{"CPU": 8}, {"CPU": 4}], {"workers": 3}, (3, 4, False)),
        ([{"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 8}], {}, (8, 1, True)),
        ([{"CPU": 8, "GPU": 4}], {"device": "cpu"}, (1, 8, False)),
        ([{"CPU": 2}], {"workers": 3}, "CPU each"),
        ([{"CPU": 8, "GPU": 1}], {"workers": 2}, "GPU each"),
    ],
)
def test_workers_fit_what_ray_has_free(nodes, resources, scaling):
    from cluster.training.workers import Scaling, choose_scaling

    if isinstance(scaling, str):
        with pytest.raises(InvalidArgument, match=scaling):
            choose_scaling(nodes, Resources(**resources), batch_size=8)
    else:
        assert choose_scaling(nodes, Resources(**resources), batch_size=8) == Scaling(*scaling)
