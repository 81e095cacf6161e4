"""The processes that torchrun starts, and how they keep in step."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class Ranks:
    """The default is a process on its own."""

    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process is the one that writes and speaks."""
        return self.rank == 0

    def gather(self, *values: float) -> Tensor:
        """Everyone's values, (ranks, values); it waits for them all."""
        table = torch.zeros(self.count, len(values), dtype=torch.float64)
        table[self.rank] = table.new_tensor(values)
        if self.count > 1:
            distributed.all_reduce(table)
        return table

    def wait(self) -> None:
        self.gather(0)

    def follow(self, module: nn.Module) -> None:
        """Takes the leader's weights, as machines can round a closed-form start differently."""
        for tensor in module.state_dict().values() if self.count > 1 else ():
            shared = tensor.contiguous()
            distributed.broadcast(shared, 0)
            tensor.copy_(shared)

    def averaging(
        self, loss: Callable[..., Tensor], parameters: Iterable[Tensor]
    ) -> Callable[..., Tensor]:
        """`loss`, whose backward pass then averages the gradients over the ranks."""
        if self.count == 1:
            return loss
        module = nn.ParameterList(parameters)
        return nn.parallel.DistributedDataParallel(_Objective(loss, module))


class _Objective(nn.Module):
    def __init__(self, loss: Callable[..., Tensor], weights: nn.Module) -> None:
        super().__init__()
        self.loss, self.weights = loss, weights

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.loss(*arguments)


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Under torchrun, joins the others and makes this rank's GPU the current one."""
    if not distributed.is_torchelastic_launched():
        yield Ranks()
        return
    if device.type == "cuda":
        local = int(os.environ["LOCAL_RANK"])
        if device.index is not None or local >= torch.cuda.device_count():
            raise ValueError("under torchrun each rank takes a GPU of its own: give --device cuda")
        torch.cuda.set_device(local)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # In a study, a rank waits for as long as another's training takes.
    distributed.init_process_group(backend, timeout=timedelta(days=7))
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
