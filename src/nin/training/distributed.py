"""The processes that share a run under torchrun. Alone, a process is a team of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nin.errors import NinError

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values.to(self.device, copy=True)
            dist.all_reduce(values)
        return values.cpu()

    def from_leader(self, action: Callable[[], T]) -> T:
        """The leader acts, and every rank gets the result or the error."""
        if self.size == 1:
            return action()
        outcome: list = [None]
        if self.leads:
            try:
                outcome = [action()]
            except NinError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], NinError):
            raise outcome[0]
        return outcome[0]

    def wrap(self, network: nn.Module) -> nn.Module:
        """The network, with its gradients averaged over the ranks."""
        return nn.parallel.DistributedDataParallel(network) if self.size > 1 else network


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield Team(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    ours = not dist.is_initialized()
    if ours:
        # torchrun's store outlives a restart, so each attempt keeps its ranks' addresses under a prefix of its own.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
