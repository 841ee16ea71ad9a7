"""The checkpoint that a killed run resumes from: weights, the optimiser's moments, and the log."""

import pickle
from pathlib import Path

import torch

from latefleet.api.errors import InvalidArgument
from latefleet.storage.durable import replacing

Log = list[dict[str, float]]  # an entry for each step, from step 0


def save_state(
    path: Path, student: torch.nn.Module, optimizer: torch.optim.Optimizer, log: Log
) -> None:
    state = {"student": student.state_dict(), "optimizer": optimizer.state_dict(), "log": log}
    with replacing(path) as file:
        torch.save(state, file)


def load_state(path: Path, student: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Log:
    if not path.exists():
        return []
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InvalidArgument(f"{path} is damaged; delete it to train from step 0") from error
    student.load_state_dict(state["student"])
    optimizer.load_state_dict(state["optimizer"])
    return state["log"]
