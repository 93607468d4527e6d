"""Barlow Twins training that resumes exactly where it stopped."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hpc_assets.encoder.augment import Views, random_views
from hpc_assets.encoder.device import autocast, half_precision, to_device
from hpc_assets.errors import StudyError


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal_weight: float) -> Tensor:
    """Pull the two views' cross-correlation matrix towards the identity."""
    first, second = (
        (z - z.mean(dim=0)) / (z.var(dim=0, correction=0) + 1e-8).sqrt() for z in (first, second)
    )
    correlation = first.T @ second / len(first)
    diagonal = correlation.diagonal()
    redundancy = correlation.square().sum() - diagonal.square().sum()
    return (1 - diagonal).square().sum() + off_diagonal_weight * redundancy


@dataclass(frozen=True)
class Plan:
    tiles: int
    batch_size: int
    steps: int
    learning_rate: float
    has_cosine_decay: bool
    beta1: float
    off_diagonal_weight: float
    views: Views
    seed: int


class Trainer:
    """Every random choice follows from the seed and the step, so none needs saving."""

    def __init__(self, network: nn.Module, plan: Plan, device: torch.device) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.losses: list[float] = []
        self._plan, self._device, self._half = plan, device, half_precision(device)
        self._optimizer = torch.optim.Adam(
            network.parameters(), plan.learning_rate, betas=(plan.beta1, 0.999)
        )
        self._scaler = torch.GradScaler(device.type, enabled=self._half == torch.float16)

    def remaining_batches(self) -> Iterator[NDArray[np.int64]]:
        """The tile numbers for each step still to come."""
        plan, first = self._plan, len(self.losses)
        steps_per_epoch = plan.tiles // plan.batch_size
        for step in range(first, plan.steps):
            epoch, batch = divmod(step, steps_per_epoch)
            if batch == 0 or step == first:
                order = np.random.default_rng([plan.seed, epoch]).permutation(plan.tiles)
            yield order[batch * plan.batch_size : (batch + 1) * plan.batch_size]

    def train(self, batches: Iterable[NDArray[np.uint8]]) -> Iterator[float]:
        """Take a step on the pixels of each of `remaining_batches`, and yield its loss."""
        self.network.train()
        for batch in batches:
            loss = self._step(to_device(batch, self._device))
            if not math.isfinite(loss):
                raise StudyError(
                    f"The training loss became {loss} at step {len(self.losses) + 1}. "
                    "Lower encoder.learning_rate in study.yaml."
                )
            self.losses.append(loss)
            yield loss

    def weights(self) -> dict[str, Tensor]:
        return {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}

    def checkpoint(self) -> dict[str, Tensor]:
        state = {f"network.{name}": value for name, value in self.weights().items()}
        for index, moments in self._optimizer.state_dict()["state"].items():
            state |= {f"adam.{index}.{name}": m.cpu().contiguous() for name, m in moments.items()}
        if scaler := self._scaler.state_dict():
            state |= {f"scaler.{n}": torch.tensor(scaler[n]) for n in ("scale", "_growth_tracker")}
        return state | {"losses": torch.tensor(self.losses, dtype=torch.float64)}

    def resume(self, checkpoint: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {
                k.removeprefix(prefix): v for k, v in checkpoint.items() if k.startswith(prefix)
            }

        self.network.load_state_dict(part("network."))
        moments = {i: part(f"adam.{i}.") for i, _ in enumerate(self.network.parameters())}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        scaling = {name: value.item() for name, value in part("scaler.").items()}
        self._scaler.load_state_dict(self._scaler.state_dict() | scaling)
        self.losses = checkpoint["losses"].tolist()

    def _step(self, tiles: Tensor) -> float:
        plan, step = self._plan, len(self.losses)
        decay = (1 + math.cos(math.pi * step / plan.steps)) / 2 if plan.has_cosine_decay else 1
        self._optimizer.param_groups[0]["lr"] = plan.learning_rate * decay
        # torch's CPU generator keeps only 32 bits of its seed, so mix the two numbers first.
        step_seed = np.random.SeedSequence(plan.seed, spawn_key=[step]).generate_state(1)[0]
        rng = torch.Generator().manual_seed(int(step_seed))
        views = [random_views(tiles, plan.views, rng) for _ in range(2)]
        with autocast(self._device, self._half):
            first, second = (
                self.network(view.contiguous(memory_format=torch.channels_last)) for view in views
            )
        loss = barlow_twins_loss(first.float(), second.float(), plan.off_diagonal_weight)
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.item()
