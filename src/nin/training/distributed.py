"""The processes that share a run under torchrun. Alone, a process is a team of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nin.devices import choose_device
from nin.errors import NinError
from nin.models.network import Network

T = TypeVar("T")

_LONGEST_WAIT = timedelta(hours=12)  # ranks wait while the leader reads a large set, and while it writes the report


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

    def wrap(self, network: Network) -> nn.Module:
        """The network, with its gradients averaged over the ranks."""
        if self.size == 1:
            return network
        # A backbone may hold layers of its own head, which never run.
        unused = network.architecture.backbone is not None
        return nn.parallel.DistributedDataParallel(network, find_unused_parameters=unused)


@contextmanager
def joined(device_name: str | None) -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        device = choose_device(device_name)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield Team(device)
        return
    device = choose_device(device_name, gpu=int(os.environ.get("LOCAL_RANK", "0")))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    ours = not dist.is_initialized()
    if ours:
        # torchrun's store outlives a restart, so each attempt keeps its ranks' addresses under a prefix of its own.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_LONGEST_WAIT, store=store, rank=rank, world_size=size)
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
