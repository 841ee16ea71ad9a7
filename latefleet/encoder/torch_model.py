"""The model as transformers runs it: the reference, the GPU path, and any architecture."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from latefleet.api.errors import InvalidArgument
from latefleet.cores import FreeCores
from latefleet.encoder import hub
from latefleet.encoder.checkpoint import check_trusted
from latefleet.encoder.files import Checkpoint, ModelFiles
from latefleet.encoder.threads import ThreadCount
from latefleet.encoder.tokenization import Window

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_PAD_TO = 32


class TorchModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str,
        precision: str,
        threads: int | None,
        remote_code: bool,
    ) -> None:
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise InvalidArgument(f"device {device!r} needs a GPU and torch finds none; use cpu")
        # torch's threads all wait for the slowest, so none may share a core.
        self._threads = ThreadCount(threads, FreeCores())
        self.batch_tokens = 512 if device == "cpu" else 32_768
        self._device = device
        self._backbone = load_pretrained(checkpoint, remote_code).to(device, _DTYPES[precision])
        self._projection = [torch.tensor(part, device=device) for part in checkpoint.projection()]
        self._max_tokens = checkpoint.max_tokens()
        # One thread makes every pass, since torch keeps GPU memory for each thread that calls it.
        self._thread = ThreadPoolExecutor(1, "encoder")

    def forward(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Unit vectors, float32 [tokens, dim], for every position of each window."""
        # A window's padding follows from its own length, never from its neighbours'.
        by_width: dict[int, list[int]] = {}
        for position, window in enumerate(windows):
            width = min(-(-len(window.ids) // _PAD_TO) * _PAD_TO, self._max_tokens)
            by_width.setdefault(width, []).append(position)
        vectors: dict[int, np.ndarray] = {}
        for width, positions in by_width.items():
            alike = [windows[position] for position in positions]
            padded = self._thread.submit(self._forward_padded, alike, width).result()
            vectors.update(zip(positions, padded, strict=True))
        return [vectors[position][: len(window.ids)] for position, window in enumerate(windows)]

    @torch.inference_mode()
    def _forward_padded(self, windows: Sequence[Window], width: int) -> np.ndarray:
        if self._device == "cpu" and (threads := self._threads.now()) != torch.get_num_threads():
            torch.set_num_threads(threads)
        hidden = self._backbone(**pad(windows, width, self._device))[0]
        projected = torch.nn.functional.linear(hidden.float(), *self._projection)
        vectors = torch.nn.functional.normalize(projected, dim=-1)
        if not vectors.isfinite().all():
            raise InvalidArgument(
                f"the model gave NaN or infinity in {hidden.dtype}; if it overflows half "
                "precision, use device cpu"
            )
        return vectors.cpu().numpy()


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
