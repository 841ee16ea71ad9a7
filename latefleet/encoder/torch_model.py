"""The model as transformers runs it: the reference, the GPU path, and any architecture."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

from latefleet.encoder.checkpoint import PROJECTION, Checkpoint
from latefleet.encoder.tokenization import Window
from latefleet.errors import InvalidArgument

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_PAD_TO = 32


class TorchModel:
    def __init__(
        self, checkpoint: Checkpoint, device: str, precision: str, threads: int | None
    ) -> None:
        if device.startswith("cuda") and not torch.cuda.is_available():
            raise InvalidArgument(f"device {device!r} needs a GPU and torch finds none; use cpu")
        if threads is not None:
            torch.set_num_threads(threads)
        self.batch_tokens = 2_048 if device == "cpu" else 32_768
        self._device = device
        self._backbone = _load_backbone(checkpoint).to(device, _DTYPES[precision]).eval()
        self._projection = torch.tensor(checkpoint.weights[PROJECTION], device=device)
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
        ids, attention = np.zeros((2, len(windows), width), np.int64)
        for row, window in enumerate(windows):
            ids[row, : len(window.ids)] = window.ids
            attention[row, : window.attended] = 1
        hidden = self._backbone(
            input_ids=torch.from_numpy(ids).to(self._device),
            attention_mask=torch.from_numpy(attention).to(self._device),
        )[0]
        projected = hidden.float() @ self._projection.T
        vectors = torch.nn.functional.normalize(projected, dim=-1)
        if not vectors.isfinite().all():
            raise InvalidArgument(
                f"the model gave NaN or infinity in {hidden.dtype}; if it overflows half "
                "precision, use device cpu"
            )
        return vectors.cpu().numpy()


def _load_backbone(checkpoint: Checkpoint) -> torch.nn.Module:
    # transformers would report the projection as an unexpected weight, under a progress bar.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        backbone, report = transformers.AutoModel.from_pretrained(
            checkpoint.folder,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (ValueError, RuntimeError) as error:
        raise InvalidArgument(
            f"transformers cannot load model {checkpoint.name!r}: {error}"
        ) from error
    missing = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
    if missing:
        raise checkpoint.lacks(missing[0])
    return backbone
