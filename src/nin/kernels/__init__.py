"""Fast paths for plain modules. They share the modules' weights and are tested against them."""

from nin.kernels.cpu.memory import keeping_freed_memory, reuse_large_blocks
from nin.kernels.dispatch import Chain, adopt, batch_share, plain_modules, run

__all__ = ["Chain", "adopt", "batch_share", "keeping_freed_memory", "plain_modules", "reuse_large_blocks", "run"]
