"""Models as transformers runs them: the reference, any architecture, and what is trained."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from latefleet.api.errors import InvalidArgument
from latefleet.encoder import hub
from latefleet.encoder.checkpoint import check_trusted
from latefleet.encoder.files import ModelFiles
from latefleet.encoder.tokenization import Window


def pad(windows: Sequence[Window], width: int, device: str | torch.device) -> dict[str, Tensor]:
    """A backbone's arguments, each int64 [windows, width]."""
    ids, attention = np.zeros((2, len(windows), width), np.int64)
    for row, window in enumerate(windows):
        ids[row, : len(window.ids)] = window.ids
        attention[row, : window.attended] = 1
    return {
        "input_ids": torch.from_numpy(ids).to(device),
        "attention_mask": torch.from_numpy(attention).to(device),
    }


def load_pretrained(files: ModelFiles, remote_code: bool, kind: str = "AutoModel") -> Any:
    """A float32 model; missing weights are an error. `kind` is a transformers auto class."""
    if remote_code:
        check_trusted(files)
    # transformers would report the projection as an unexpected weight, under a progress bar.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    from_hub = remote_code and files.revision  # the snapshot lacks the code
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            files.name if from_hub else files.folder,
            revision=files.revision,
            code_revision=files.code_revision,
            dtype=torch.float32,
            trust_remote_code=remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to name them below
        )
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        raise InvalidArgument(f"transformers cannot load model {files.name!r}: {error}") from error
    missing = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
    missing += sorted(
        f"{name} of shape {(*shape,)}" for name, _, shape in report["mismatched_keys"]
    )
    if missing:
        raise files.lacks(missing[0])
    if files.language:
        model.set_default_language(files.language)
    return model.eval()


def load_tokenizer(files: ModelFiles) -> Any:
    files.file(hub.TOKENIZER)  # without it, transformers makes up an empty vocabulary
    try:
        return transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise InvalidArgument(
            f"transformers cannot load the tokenizer of model {files.name!r}: {error}"
        ) from error
