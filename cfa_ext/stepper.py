"""One stage of training, and the loop that steps it without waiting for the device."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cfa_ext import kernels
from cfa_ext.ranks import Ranks

WARM_UP_STEPS = 3  # before a capture: these create the optimiser's state and cuBLAS's workspace

Loss = Callable[[Tensor, Tensor], Tensor]  # of the run's step number and alpha, on the device
Schedule = Callable[[int, float], tuple[float, float]]  # step, progress -> rate factor, alpha


@dataclass
class Stage:
    name: str
    optimisers: list[torch.optim.Optimizer]  # none, if `loss` makes its own moves
    loss: Loss
    schedule: Schedule
    steps: float  # it ends after this many steps,
    deadline: float  # or when the run is this many seconds old
    capturable: bool = True  # whether a step never waits for the device
    has_decoder: bool = True
    least_steps: int = 1  # whatever the deadline

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self.optimisers for group in optimiser.param_groups]


class Stepper:
    """Everything that changes between steps lives on the device, so a GPU replays one graph."""

    def __init__(self, stage: Stage, first_step: int, device: torch.device, ranks: Ranks) -> None:
        self.stage, groups = stage, stage.groups
        parameters = [p for group in groups for p in group["params"]]
        # The other stages have no batch to share out.
        self.loss = ranks.averaging(stage.loss, parameters) if stage.has_decoder else stage.loss
        self.base = torch.tensor([group["lr"] for group in groups])
        self.knobs = torch.zeros(1 + len(groups), device=device)  # alpha, then each group's rate
        for index, group in enumerate(groups):
            group["lr"] = self.knobs[1 + index]
        self.step_number = torch.tensor(first_step, device=device)
        self.loss_sum = torch.zeros((), device=device)
        self.warm_ups = WARM_UP_STEPS if device.type == "cuda" and stage.capturable else None
        self.graph: torch.cuda.CUDAGraph | None = None

    def run(self, schedule: Sequence[tuple[float, float]]) -> float:
        """Take one step per (rate factor, alpha), and wait once, for their mean loss."""
        factors, alphas = torch.tensor(schedule).T
        rows = torch.cat([alphas[:, None], factors[:, None] * self.base], 1).to(self.knobs.device)
        self.loss_sum.zero_()
        # TF32 rounds far below the sensor's noise, and trebles a GPU's rate.
        with (
            torch.cuda.device(rows.device if rows.is_cuda else -1),
            kernels.matmul_precision("tf32"),
        ):
            for row in rows:
                self.knobs.copy_(row)
                if self.graph:
                    self.graph.replay()
                elif self.warm_ups is None:
                    self.step()
                else:
                    self._warm_up()
        if self.graph:  # a replay changes the weights without torch's knowledge
            torch.autograd.graph.increment_version(
                [p for g in self.stage.groups for p in g["params"]]
            )
        return self.loss_sum.item() / len(rows)

    def step(self) -> None:
        loss = self.loss(self.step_number, self.knobs[0])
        if self.stage.optimisers:
            loss.backward()
        for optimiser in self.stage.optimisers:
            optimiser.step()
            optimiser.zero_grad()  # to None, so that a capture takes them from the graph's pool
        self.loss_sum += loss.detach()
        self.step_number += 1

    def _warm_up(self) -> None:
        """A real step on a side stream, as capture requires; the last one is followed by it."""
        assert self.warm_ups
        if self.warm_ups == WARM_UP_STEPS:
            self.side = torch.cuda.Stream()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            self.step()
        torch.cuda.current_stream().wait_stream(self.side)
        self.warm_ups -= 1
        if not self.warm_ups:
            for group in self.stage.groups:
                group["capturable"] = True
            gc.collect()  # freeing an old graph during a capture would spoil it
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.side):  # records, and runs nothing
                self.step()
