"""How the workers of a run divide work, and put the pieces together."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    """As one worker sees it."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"

    def local_slice(self, total: int) -> slice:
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def all_gather(self, local: Tensor, total: int) -> Tensor:
        """Every worker's share of `total` rows, on every worker. Gradients flow back through it."""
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
    """Adds over workers. Each then computes the same loss, so a gradient arrives once from each,
    which the averaging of the weights' gradients undoes."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)
