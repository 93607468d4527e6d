"""A training loop that resumes exactly where it stopped."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor, nn

from hpc_assets.encoder.device import half_precision, to_device
from hpc_assets.encoder.team import Team
from hpc_assets.errors import StudyError


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    learning_rate: float
    has_cosine_decay: bool
    beta1: float
    seed: int


class Loop(ABC):
    """Every random choice follows from the seed and the step, so none needs saving."""

    section: ClassVar[str]
    """The part of study.yaml that holds its settings."""

    def __init__(
        self, network: nn.Module, schedule: Schedule, device: torch.device, team: Team
    ) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.losses: list[float] = []
        self.schedule, self._device, self._half = schedule, device, half_precision(device)
        self._optimizer = torch.optim.Adam(
            network.parameters(), schedule.learning_rate, betas=(schedule.beta1, 0.999)
        )
        self._scaler = torch.GradScaler(device.type, enabled=self._half == torch.float16)
        self.team = team

    @abstractmethod
    def remaining_batches(self) -> Iterator[NDArray[np.int64]]:
        """The tile numbers for each step still to come."""

    @abstractmethod
    def _loss(self, tiles: Tensor, rng: Generator) -> Tensor:
        """Of the whole batch, of which `tiles` are this process's share."""

    def own_batches(self) -> Iterator[NDArray[np.int64]]:
        """This process's share of each of `remaining_batches`."""
        for batch in self.remaining_batches():
            if len(batch) < self.team.size:
                raise StudyError(
                    f"A batch of {len(batch)} tiles cannot be shared among {self.team.size} "
                    "processes. Lower compute.training_processes."
                )
            yield batch[self.team.share(len(batch))]

    def train(self, batches: Iterable[NDArray[np.uint8]]) -> Iterator[float]:
        """Take a step on the pixels of each of `own_batches`, and yield its loss."""
        self.network.train()
        objective = self.team.averaging(self.network, self._loss)
        for batch in batches:
            loss = self._step(objective, to_device(batch, self._device))
            if not math.isfinite(loss):
                raise StudyError(
                    f"The training loss became {loss} at step {len(self.losses) + 1}. "
                    f"Lower {self.section}.learning_rate in study.yaml."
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
        self.network.load_state_dict(part(checkpoint, "network."))
        indices = range(len(list(self.network.parameters())))
        moments = {i: found for i in indices if (found := part(checkpoint, f"adam.{i}."))}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        scaling = {name: value.item() for name, value in part(checkpoint, "scaler.").items()}
        self._scaler.load_state_dict(self._scaler.state_dict() | scaling)
        self.losses = checkpoint["losses"].tolist()

    def _step(self, objective: Callable[..., Tensor], tiles: Tensor) -> float:
        plan, step = self.schedule, len(self.losses)
        decay = (1 + math.cos(math.pi * step / plan.steps)) / 2 if plan.has_cosine_decay else 1
        self._optimizer.param_groups[0]["lr"] = plan.learning_rate * decay
        # torch's CPU generator keeps only 32 bits of its seed, so mix the two numbers first.
        step_seed = np.random.SeedSequence(plan.seed, spawn_key=[step]).generate_state(1)[0]
        loss = objective(tiles, Generator().manual_seed(int(step_seed)))
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.item()


def part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
