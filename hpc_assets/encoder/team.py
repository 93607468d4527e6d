"""Several processes that share each batch, and take the step that one process would."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def join(self, meeting_place: Path, device: torch.device) -> None:
        """The processes meet through a file, and talk over the loopback interface only."""
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            torch.set_num_threads(max(1, torch.get_num_threads() // self.size))
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=f"file://{meeting_place}",
            rank=self.rank,
            world_size=self.size,
        )

    def share(self, count: int) -> slice:
        """This process's rows of a batch."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, rows: Tensor, count: int) -> Tensor:
        """All `count` rows, from each process's share.

        Every process then computes the whole loss, so the gradient that comes back to a share is
        `size` times its own. DistributedDataParallel's mean over the processes undoes that.
        """
        if self.size == 1:
            return rows
        own = self.share(count)
        padded = functional.pad(rows, (0, 0, own.start, count - own.stop))
        whole: Tensor = _Sum.apply(padded)
        return whole

    def averaging(self, network: nn.Module, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`loss`, with a backward pass that averages the network's gradients over the processes."""
        if self.size == 1:
            return loss
        # A static graph may leave parameters unused, as some of timm's networks do.
        return nn.parallel.DistributedDataParallel(_Objective(network, loss), static_graph=True)

    def whole_batch_norm(self) -> AbstractContextManager[object]:
        """Within it, batch norm takes its moments over every process's rows."""
        return _WholeBatchNorm(self) if self.size > 1 else nullcontext()


ALONE = Team()


class _Objective(nn.Module):
    """One forward pass for each backward pass, although a loss may run the network twice."""

    def __init__(self, network: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._loss = network, loss

    def forward(self, *arguments: object) -> Tensor:
        return self._loss(*arguments)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_: object, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return _Sum.forward(_, gradient)


class _WholeBatchNorm(TorchFunctionMode):
    """torch's SyncBatchNorm refuses a CPU, and would drop the activations in timm's norm layers."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team = team

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _normalise(
        self,
        given: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x = given.to(torch.promote_types(given.dtype, torch.float32))
        own_var, own_mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        own = torch.cat([own_mean, own_var, torch.full_like(own_mean, x.numel() // x.shape[1])])
        means, variances, counts = self._team.gather(own[None], self._team.size).chunk(3, dim=1)
        counts = counts.detach()
        total = counts.sum(dim=0)
        mean = (counts * means).sum(dim=0) / total
        var = (counts * (variances + (means - mean).square())).sum(dim=0) / total
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(var.detach() * total / (total - 1), momentum)
        scale = (var + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (x.dim() - 2))
        return torch.addcmul(shift.view(shape), x, scale.view(shape)).to(given.dtype)
