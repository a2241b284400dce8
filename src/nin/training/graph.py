"""Replay a training step from a CUDA graph, so that the host launches one thing and not hundreds."""

from collections.abc import Callable

import torch

from nin.console import log
from nin.training.feed import Batch

_STEPS_BEFORE_CAPTURE = 3


class Graphed:
    """Runs `step` as it is a few times, so that cuDNN and the kernels settle, then captures it and replays it."""

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self.step, self.calls = step, 0
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> None:
        if self.calls == _STEPS_BEFORE_CAPTURE:
            self.inputs = Batch(*(tensor.clone() for tensor in batch))
            self.graph = self._capture()
        self.calls += 1
        if self.graph is None:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        for held, new in zip(self.inputs, batch, strict=True):
            held.copy_(new)
        self.graph.replay()

    def _capture(self) -> "torch.cuda.CUDAGraph | None":
        """Capturing runs nothing, so a failure leaves the weights as they were."""
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        untouched = generator.clone_state()
        graph = torch.cuda.CUDAGraph()
        try:
            # A capture that fails does not put the current stream back, so the outer block does.
            with (
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                self.step(self.inputs)
        except RuntimeError as error:
            generator.graphsafe_set_state(untouched)  # its own state still takes a capture to be under way
            reason = str(error).strip().partition("\n")[0]
            log.warning(f"The step could not be captured as a CUDA graph ({reason}). Training goes on without one.")
            return None
        return graph
