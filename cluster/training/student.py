"""The model in training: token windows to MaxSim scores, with gradients."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cluster.training.losses import maxsim
from cluster.training.process_group import ProcessGroup
from latefleet.encoder import hub
from latefleet.encoder.backbones.pretrained import load_pretrained, pad
from latefleet.encoder.checkpoint import locate
from latefleet.encoder.files import Projection
from latefleet.encoder.modules.multi_vector import MultiVectorCheckpoint
from latefleet.encoder.modules.pylate import write_modules
from latefleet.encoder.spec import EncoderSpec
from latefleet.encoder.tokenization import Tokenizer, Window

_TOKENS_PER_PASS = {"cpu": 1_024, "cuda": 16_384}  # a CPU is fastest on what fits its cache


class Student(nn.Module):
    """Runs without dropout, so that an update does not depend on how workers divide the batch."""

    def __init__(self, spec: EncoderSpec, group: ProcessGroup) -> None:
        super().__init__()
        self._spec, self._group = spec, group
        self._checkpoint = locate(spec)
        self.tokenizer = Tokenizer(spec, self._checkpoint)
        self.backbone = load_pretrained(self._checkpoint, spec.remote_code)
        if group.device.type == "cpu" and self.backbone.config.model_type == "bert":
            self.backbone.set_attn_implementation("eager")  # the fused backward pass is slower
        weight, bias = map(torch.tensor, self._checkpoint.projection())
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias, requires_grad=bool(bias.any()))
        self.to(group.device)

    def window(self, text: str, truncate: int | None = None) -> Window:
        """A document's first window, marking the tokens whose vectors an index would keep."""
        if stored := self.tokenizer.stored_windows(text, truncate):
            return stored[0]
        [empty] = self.tokenizer.document("")
        return replace(empty, kept=np.zeros_like(empty.kept))

    def forward(self, queries: Sequence[Window], documents: Sequence[Window]) -> Tensor:
        """[queries, documents]. Every worker passes the same batch, and encodes a slice."""
        local = documents[self._group.local_slice(len(documents))]
        scores = self.score(self.encode_queries(queries), local)
        return self._group.all_gather(scores.T, len(documents)).T

    def encode_queries(self, queries: Sequence[Window]) -> Tensor:
        """[queries, tokens, dim], padded with zero vectors."""
        width = max(len(window.ids) for window in queries)
        vectors, kept = self._encode(queries[self._group.local_slice(len(queries))], width)
        return self._group.all_gather(vectors * kept[..., None], len(queries))

    def score(self, queries: Tensor, documents: Sequence[Window]) -> Tensor:
        """[queries, documents]. Documents of like length share a pass, which saves padding."""
        order = np.argsort([-len(window.ids) for window in documents], kind="stable")
        scores, start = [], 0
        while start < len(order):
            width = len(documents[order[start]].ids)
            count = max(1, _TOKENS_PER_PASS[self._group.device.type] // width)
            members = [documents[position] for position in order[start : start + count]]
            scores.append(maxsim(queries, *self._encode(members, width)))
            start += count
        return torch.cat(scores, dim=1)[:, np.argsort(order)]

    def save(self, folder: Path) -> None:
        """Saves in PyLate's format, unless the base is in one whose settings that cannot hold."""
        self.backbone.save_pretrained(folder)
        for name in (hub.TOKENIZER, hub.SPECIAL_TOKENS):
            shutil.copyfile(self._checkpoint.file(name), folder / name)
        projection = Projection(*(part.numpy(force=True) for part in (self.weight, self.bias)))
        if isinstance(self._checkpoint, MultiVectorCheckpoint):
            self._checkpoint.write_modules(folder, projection)
            return
        conventions = asdict(self._spec) | {
            "query_marker": self.tokenizer.query_marker,
            "document_marker": self.tokenizer.document_marker,
            "document_length": self.tokenizer.window_tokens,
            "skip_tokens": self._spec.skip_tokens or self.tokenizer.skipped_tokens(),
        }
        write_modules(folder, projection, conventions)

    def _encode(self, windows: Sequence[Window], width: int) -> tuple[Tensor, Tensor]:
        """Unit vectors [windows, width, dim], and which of them are kept."""
        with self._group.autocast():
            hidden = self.backbone(**pad(windows, width, self._group.device))[0]
        projected = nn.functional.linear(hidden.float(), self.weight, self.bias)
        kept = np.stack([np.pad(each.kept, (0, width - len(each.kept))) for each in windows])
        return nn.functional.normalize(projected, dim=-1), torch.from_numpy(kept).to(hidden.device)
