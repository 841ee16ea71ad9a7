"""Divides a batch among the training workers, and gathers their results."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    """One worker's rank and device among the workers of a run. The default is a lone worker."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"

    def local_slice(self, total: int) -> slice:
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def all_gather(self, local: Tensor, total: int) -> Tensor:
        """Joins every worker's slice of `total` rows. Gradients flow back through it."""
        if self.size == 1:
            return local
        whole = local.new_zeros(total, *local.shape[1:])
        whole[self.local_slice(total)] = local
        return _AllReduce.apply(whole)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._uses_bf16())

    def _uses_bf16(self) -> bool:
        if self.precision != "auto":
            return self.precision == "bf16"
        return self.device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _AllReduce(torch.autograd.Function):
    """A differentiable sum over workers.

    Every worker computes the same loss, so the backward pass multiplies gradients by their number.
    DistributedDataParallel's averaging then divides that out.
    """

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)
