"""Rewrite some layers of an ONNX graph in int8, as the QuantizeLinear and DequantizeLinear pairs that runtimes fuse.

The ranges are measured once, so that trying another choice of layers costs little.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto, helper, numpy_helper

_WEIGHT_STEPS = 63  # either side of zero. With 127, sums overflow on x86 processors without VNNI
_DEPTHWISE_STEPS = 127  # which have a kernel of their own
_BIAS_STEPS = 1 << 30
_IMAGES_IN_RANGE = 0.97  # the rest are clipped, so that one odd image does not coarsen all the others


class Range(NamedTuple):
    """uint8 values stand for `(value - zero) * step`."""

    step: np.float32
    zero: np.uint8

    @classmethod
    def covering(cls, lowest: float, highest: float) -> "Range":
        lowest, highest = min(lowest, 0), max(highest, 0)
        step = max(highest - lowest, 1e-6) / 255
        return cls(np.float32(step), np.uint8(round(-lowest / step)))


class Quantizer:
    """A layer is a convolution or a matrix product with stored weights. It goes by the name of its output."""

    def __init__(self, model: ModelProto, batches: Iterable[np.ndarray]) -> None:
        self._model = model
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._nodes = {node.output[0]: node for node in model.graph.node if self._is_layer(node)}
        self._ranges: dict[str, Range] = {}
        self._means: dict[str, np.ndarray] = {}  # of each channel
        self._measure(batches)

    @property
    def layers(self) -> list[str]:
        return list(self._nodes)

    def weights_in(self, layers: Collection[str]) -> int:
        return sum(int(np.prod(self._stored[self._nodes[layer].input[1]].dims)) for layer in layers)

    def quantized(self, layers: Collection[str]) -> ModelProto:
        rounded = {name for layer in layers for name in self._maps_of(self._nodes[layer])}
        graph = _Graph()
        for original in self._model.graph.node:
            node = NodeProto()
            node.CopyFrom(original)
            result = node.output[0]
            if result in layers:
                self._round_weights(node, graph)
            graph.nodes.append(node)
            if result in rounded:
                node.output[0] = f"{result}.float"
                graph.round(node.output[0], result, self._ranges[result])
        return graph.in_place_of(self._model)

    def _is_layer(self, node: NodeProto) -> bool:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.input[0] in self._stored:
            return False
        has_own_weights = all(name in self._stored for name in node.input[1:])
        return has_own_weights and (node.op_type == "Conv" or len(self._stored[node.input[1]].dims) == 2)

    def _maps_of(self, node: NodeProto) -> list[str]:
        """What must be in uint8 for a runtime to fuse the layer. A matrix product may give floats."""
        if node.op_type != "Conv":
            return [node.input[0]]
        readers = self._readers[node.output[0]]
        if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip"):
            return [node.input[0], readers[0].output[0]]
        return [node.input[0], node.output[0]]

    def _measure(self, batches: Iterable[np.ndarray]) -> None:
        names = list(dict.fromkeys(name for node in self._nodes.values() for name in self._maps_of(node)))
        session = self._session_giving(names)
        extremes: dict[str, list[tuple[float, float]]] = defaultdict(list)
        means: dict[str, list[np.ndarray]] = defaultdict(list)
        for pixels in batches:
            for name, values in zip(names, session.run(names, {"images": pixels}), strict=True):
                by_image = values.reshape(len(pixels), -1)
                extremes[name] += zip(by_image.min(1), by_image.max(1), strict=True)
                if values.ndim == 4:
                    means[name].append(values.mean((0, 2, 3)))
        for name in names:
            lows, highs = np.transpose(extremes[name])
            lowest, highest = np.quantile(lows, 1 - _IMAGES_IN_RANGE), np.quantile(highs, _IMAGES_IN_RANGE)
            self._ranges[name] = Range.covering(float(lowest), float(highest))
        self._means = {name: np.mean(parts, 0) for name, parts in means.items()}
        for node in self._model.graph.node:  # with one range on both sides, a runtime pools in uint8
            if node.op_type == "MaxPool" and node.input[0] in self._ranges:
                self._ranges[node.output[0]] = self._ranges[node.input[0]]

    def _session_giving(self, names: list[str]) -> onnxruntime.InferenceSession:
        model = ModelProto()
        model.CopyFrom(self._model)
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def _round_weights(self, node: NodeProto, graph: "_Graph") -> None:
        name, weights = node.output[0], numpy_helper.to_array(self._stored[node.input[1]])
        if node.op_type != "Conv":
            is_transposed = any(setting.name == "transB" and setting.i for setting in node.attribute)
            outputs = 0 if is_transposed else 1
            steps = np.abs(weights).max(1 - outputs, keepdims=True).clip(min=1e-12) / _WEIGHT_STEPS
            node.input[1] = graph.store(f"{name}.weights", weights / steps, np.int8, steps.ravel(), axis=outputs)
            return

        bias = np.zeros(len(weights), np.float32)
        if len(node.input) > 2:
            bias = numpy_helper.to_array(self._stored[node.input.pop()])
        means, input_step = self._means[node.input[0]], self._ranges[node.input[0]].step
        groups = len(means) // weights.shape[1]
        is_depthwise = groups == len(means) == len(weights)
        steps = np.abs(weights).max((1, 2, 3)) / (_DEPTHWISE_STEPS if is_depthwise else _WEIGHT_STEPS)
        steps = np.maximum(steps, np.abs(bias) / input_step / _BIAS_STEPS).clip(min=1e-12)
        counts = np.rint(weights / steps[:, None, None, None])

        # Rounding the weights moves each output's mean, and the bias takes that back.
        errors = (counts * steps[:, None, None, None] - weights).sum((2, 3))
        means_read = means.reshape(groups, -1).repeat(len(weights) // groups, 0)
        bias = bias - (errors * means_read).sum(1)
        bias_steps = steps * input_step
        node.input[1] = graph.store(f"{name}.weights", counts, np.int8, steps, axis=0)
        node.input.append(graph.store(f"{name}.bias", bias / bias_steps, np.int32, bias_steps, axis=0))


class _Graph:
    """Nodes in order, with the new tensors that they read."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._tensors: list[onnx.TensorProto] = []

    def round(self, source: str, result: str, to: Range) -> None:
        terms = [self._constant(f"{result}.step", to.step), self._constant(f"{result}.zero", to.zero)]
        self._add("QuantizeLinear", [source, *terms], f"{result}.uint8")
        self._add("DequantizeLinear", [f"{result}.uint8", *terms], result)

    def store(self, name: str, counts: np.ndarray, kind: type, steps: np.ndarray, axis: int) -> str:
        inputs = [
            self._constant(f"{name}.counts", np.rint(counts).astype(kind)),
            self._constant(f"{name}.step", steps.astype(np.float32)),
            self._constant(f"{name}.zero", np.zeros(len(steps), kind)),
        ]
        self._add("DequantizeLinear", inputs, name, axis=axis)
        return name

    def in_place_of(self, original: ModelProto) -> ModelProto:
        read = {name for node in self.nodes for name in node.input}
        old = original.graph
        tensors = [tensor for tensor in (*old.initializer, *self._tensors) if tensor.name in read]
        graph = helper.make_graph(self.nodes, old.name, old.input, old.output, tensors)
        model = helper.make_model(graph, opset_imports=original.opset_import, ir_version=original.ir_version)
        model.metadata_props.extend(original.metadata_props)
        return model

    def _add(self, kind: str, inputs: list[str], output: str, **attributes: int) -> None:
        self.nodes.append(helper.make_node(kind, inputs, [output], f"{kind} {output}", None, None, None, **attributes))

    def _constant(self, name: str, values: np.ndarray | np.generic) -> str:
        self._tensors.append(numpy_helper.from_array(np.asarray(values), name))
        return name
