"""Run an exported model with ONNX Runtime."""

import base64
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from nin.errors import InputError
from nin.formats import seal
from nin.inference.engine import Outputs, images_per_batch
from nin.models.card import Card
from nin.parallel import cores
from nin.tasks.task import pooled


class OnnxEngine:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        content = path.read_bytes()
        if seal.is_damaged(content):
            raise InputError(f"{path} is damaged: it does not match its checksum. Copy or export it again.")
        self._session = self._open(content)  # from bytes, so that the file cannot pull in other files
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.card = Card.from_metadata(metadata, path)
        self.batch_size = images_per_batch(self.card, 16 * 1024 * cores())
        spec = self.card.architecture
        self._output = "maps" if spec.has_maps else "probabilities"
        try:
            stored = {name: base64.b64decode(metadata.get(f"seen.{name}", "")) for name in ("train", "val", "pixels")}
            self.seen = {name: np.frombuffer(keys, np.uint64) for name, keys in stored.items() if keys}
            outputs = {output.name: output.shape[1] for output in self._session.get_outputs()}
            inputs = [(i.name, i.type, i.shape[1:]) for i in self._session.get_inputs()]
            if (
                inputs != [("images", "tensor(uint8)", [*spec.size, spec.channels])]
                or outputs[self._output] != spec.classes
            ):
                raise ValueError("its graph does not match its card")
        except (ValueError, LookupError) as error:
            raise InputError(f"{path} is damaged ({error}). Export it again.") from None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A session cannot be pickled, so another process opens the file for itself."""
        return OnnxEngine, (self.path,)

    def _open(self, content: bytes) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = cores(), 4
        try:
            return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no base class
            reason = str(error).rpartition(" : ")[2].strip().rstrip(".")
            raise InputError(f"{self.path} is damaged, or is not an ONNX model ({reason}). Export it again.") from None

    @cached_property
    def _session_for_any_size(self) -> Any:
        import onnx

        model = onnx.load_from_string(self.path.read_bytes())
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.ClearField("shape")
        return self._open(model.SerializeToString())

    def probabilities(self, pixels: np.ndarray) -> np.ndarray:
        """The graph's own output, as other programs will read it."""
        return self._session.run(["probabilities"], {"images": pixels})[0]

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        if "embedding" not in [output.name for output in self._session.get_outputs()]:
            raise InputError(f"{self.path} was exported before ONNX files had an embedding. Export it again.")
        return self._session.run(["embedding"], {"images": pixels})[0]

    def refresh(self) -> None:
        """A session cannot be changed."""

    def expect(self, images: int) -> None:
        """ONNX Runtime runs a long job as it does a short one."""

    def __call__(self, pixels: np.ndarray) -> Outputs:
        session = self._session if pixels.shape[1:3] == self.card.architecture.size else self._session_for_any_size
        (result,) = session.run([self._output], {"images": pixels})
        if self._output == "maps":
            return pooled(result, self.card.task), result
        return np.log(result.clip(min=1e-38)), None
