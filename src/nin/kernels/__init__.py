"""Fast paths for plain modules. They share the modules' weights and are tested against them."""

from nin.kernels.cpu.memory import keeping_freed_memory, reuse_large_blocks
from nin.kernels.dispatch import Chain, adopt, batch_share, cpu_kernels_are_on, plain_modules, run, working_on
from nin.kernels.jobs import Job
from nin.kernels.padded import AvgPool2d
from nin.kernels.stages import Mean

__all__ = [
    "AvgPool2d",
    "Chain",
    "Job",
    "Mean",
    "adopt",
    "batch_share",
    "cpu_kernels_are_on",
    "keeping_freed_memory",
    "plain_modules",
    "reuse_large_blocks",
    "run",
    "working_on",
]
