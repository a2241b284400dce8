"""Batch norm and biases. Neither touches the maps: they turn their neighbours' sums into numbers for each channel."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nin.kernels.gpu.forms import Step
from nin.kernels.gpu.tape import Flow, Maps, Tape, new_maps, pixels
from nin.kernels.gpu.tiles import Pointer, Scalar, Tile, columns_for, load_flow, load_tile, load_vector, store_tile

_COLUMNS = tl.constexpr(8)  # one sector of memory, so that many programs share the work
_PARTS = tl.constexpr(512)


@triton.jit
def _totals(SUMS: Pointer, parts: Scalar, columns: Tile, CHANNELS: tl.constexpr) -> tl.tuple:
    """Both sums over all of their parts. They are in float64 from here on, since their differences cancel."""
    first = tl.zeros([_COLUMNS], tl.float64)
    second = tl.zeros([_COLUMNS], tl.float64)
    for start in range(0, parts, _PARTS):
        part = start + tl.arange(0, _PARTS)
        first += tl.sum(load_tile(SUMS, 2 * part, part < parts, columns, CHANNELS), 0).to(tl.float64)
        second += tl.sum(load_tile(SUMS, 2 * part + 1, part < parts, columns, CHANNELS), 0).to(tl.float64)
    return first, second


@triton.jit
def _store(VECTOR: Pointer, columns: Tile, CHANNELS: tl.constexpr, values: Tile) -> None:
    tl.store(VECTOR + columns, values.to(tl.float32).to(VECTOR.dtype.element_ty), columns < CHANNELS)


@triton.jit(do_not_specialize=["parts", "count"])
def norm_forward(
    SUMS: Pointer,
    BIAS: Pointer,
    GAMMA: Pointer,
    BETA: Pointer,
    MEAN: Pointer,
    VARIANCE: Pointer,
    BATCHES: Pointer,
    TERMS: Pointer,
    parts: Scalar,
    count: Scalar,
    momentum: Scalar,
    eps: Scalar,
    CHANNELS: tl.constexpr,
) -> None:
    """TERMS gets four rows: the scale, the shift, the mean of the raw maps, and one over their deviation.

    The raw maps lack their convolution's bias. With no SUMS, the running statistics are used and left alone.
    """
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    running_mean = load_vector(MEAN, columns, CHANNELS)
    running_variance = load_vector(VARIANCE, columns, CHANNELS)
    bias = tl.zeros([_COLUMNS], tl.float32)
    if BIAS is not None:
        bias = load_vector(BIAS, columns, CHANNELS)
    if SUMS is None:
        mean = running_mean - bias
        variance = running_variance
    else:
        total, total_square = _totals(SUMS, parts, columns, CHANNELS)
        exact_mean = total / count
        variance = (total_square / count - exact_mean * exact_mean).to(tl.float32)
        variance = tl.where(variance < 0, 0.0, variance)
        mean = exact_mean.to(tl.float32)
        unbiased = variance * count / (count - 1)
        tl.debug_barrier()  # several threads read each running statistic, and one writes it
        _store(MEAN, columns, CHANNELS, running_mean + momentum * (mean + bias - running_mean))
        _store(VARIANCE, columns, CHANNELS, running_variance + momentum * (unbiased - running_variance))
        if tl.program_id(0) == 0:
            tl.atomic_add(BATCHES, 1)
    inverse_deviation = 1 / tl.sqrt_rn(variance + eps)
    scale = load_vector(GAMMA, columns, CHANNELS) * inverse_deviation
    _store(TERMS, columns, CHANNELS, scale)
    _store(TERMS + CHANNELS, columns, CHANNELS, load_vector(BETA, columns, CHANNELS) - mean * scale)
    _store(TERMS + 2 * CHANNELS, columns, CHANNELS, mean)
    _store(TERMS + 3 * CHANNELS, columns, CHANNELS, inverse_deviation)


@triton.jit(do_not_specialize=["parts", "count"])
def norm_backward(
    SUMS: Pointer,
    TERMS: Pointer,
    FACTORS: Pointer,
    BY_BIAS: Pointer,
    BY_GAMMA: Pointer,
    BY_BETA: Pointer,
    parts: Scalar,
    count: Scalar,
    CHANNELS: tl.constexpr,
    MEASURED: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    scale = load_vector(TERMS, columns, CHANNELS)
    mean = load_vector(TERMS + 2 * CHANNELS, columns, CHANNELS)
    inverse_deviation = load_vector(TERMS + 3 * CHANNELS, columns, CHANNELS)
    by_beta, by_scale = _totals(SUMS, parts, columns, CHANNELS)
    by_gamma = (by_scale - mean * by_beta) * inverse_deviation
    zeros = tl.zeros([_COLUMNS], tl.float64)
    if MEASURED:  # the mean takes any bias away again
        on_raw = -scale * inverse_deviation * by_gamma / count
        constant = -scale * by_beta / count - on_raw * mean
        by_bias = zeros
    else:
        on_raw = zeros
        constant = zeros
        by_bias = scale * by_beta
    _store(FACTORS, columns, CHANNELS, scale)
    _store(FACTORS + CHANNELS, columns, CHANNELS, on_raw)
    _store(FACTORS + 2 * CHANNELS, columns, CHANNELS, constant)
    _store(BY_BIAS, columns, CHANNELS, by_bias)
    _store(BY_GAMMA, columns, CHANNELS, by_gamma)
    _store(BY_BETA, columns, CHANNELS, by_beta)


@triton.jit(do_not_specialize=["count"])
def apply_factors(
    FLOW: Pointer,
    RAW: Pointer,
    FACTORS: Pointer,
    PLAIN: Pointer,
    count: Scalar,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // SLICES * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % SLICES * COLUMNS + tl.arange(0, COLUMNS)
    flow = load_flow(FLOW, RAW, FACTORS, rows, rows < count, columns, CHANNELS)
    store_tile(PLAIN, rows, rows < count, columns, CHANNELS, flow)


def _grid(channels: int) -> tuple[int]:
    return (math.ceil(channels / _COLUMNS.value),)


def normalize(raw: Tensor, sums: Tensor | None, step: Step, tape: Tape) -> Maps:
    """Batch norm and its ReLU, still to be applied. With `sums`, the running statistics are updated."""
    assert step.statistics is not None
    channels = raw.shape[1]
    terms = raw.new_empty((4, channels), dtype=torch.float32)
    tape.launcher.launch(
        norm_forward,
        _grid(channels),
        SUMS=sums,
        BIAS=step.weights.bias,
        GAMMA=step.weights.gamma,
        BETA=step.weights.beta,
        MEAN=step.statistics.mean,
        VARIANCE=step.statistics.variance,
        BATCHES=step.statistics.batches,
        TERMS=terms,
        parts=0 if sums is None else len(sums),
        count=pixels(raw),
        momentum=float(step.statistics.momentum),
        eps=float(step.statistics.eps),
        CHANNELS=channels,
    )
    tape.record(Normalized(step.place, raw, terms, measured=sums is not None))
    return Maps(raw, scale=terms[0], shift=terms[1], relu=True)


class Normalized(NamedTuple):
    place: int
    raw: Tensor
    terms: Tensor
    measured: bool

    def backward(self, flow: Flow, tape: Tape) -> Flow:
        assert flow.sums is not None
        channels = self.raw.shape[1]
        factors = self.terms.new_empty(3, channels)
        for name in ("bias", "gamma", "beta"):
            tape.gradients[self.place, name] = self.terms.new_empty(channels)
        tape.launcher.launch(
            norm_backward,
            _grid(channels),
            SUMS=flow.sums,
            TERMS=self.terms,
            FACTORS=factors,
            BY_BIAS=tape.gradients[self.place, "bias"],
            BY_GAMMA=tape.gradients[self.place, "gamma"],
            BY_BETA=tape.gradients[self.place, "beta"],
            parts=len(flow.sums),
            count=pixels(self.raw),
            CHANNELS=channels,
            MEASURED=self.measured,
        )
        return Flow(flow.values, raw=self.raw, factors=factors)


def shift(raw: Tensor, step: Step, tape: Tape) -> Maps:
    """A stage's bias and ReLU, still to be applied."""
    bias = step.weights.bias
    if bias is None:
        bias = raw.new_zeros(raw.shape[1], dtype=torch.float32)
    tape.record(Shifted(step.place))
    return Maps(raw, shift=bias, relu=step.form.relu)


class Shifted(NamedTuple):
    place: int

    def backward(self, flow: Flow, tape: Tape) -> Flow:
        if (self.place, "bias") in tape.wanted:
            assert flow.sums is not None
            tape.gradients[self.place, "bias"] = flow.sums[:, 0].sum(0)
        return Flow(flow.values)


def plain_flow(flow: Flow, tape: Tape) -> Flow:
    """The gradient with batch norm's factors applied, for a reader that cannot apply them itself."""
    if flow.factors is None:
        return flow
    channels, count = flow.values.shape[1], pixels(flow.values)
    columns = columns_for(channels)
    rows = 2048 // columns
    plain = new_maps(flow.values, flow.values.shape)
    tape.launcher.launch(
        apply_factors,
        (math.ceil(count / rows) * math.ceil(channels / columns),),
        FLOW=flow.values,
        RAW=flow.raw,
        FACTORS=flow.factors,
        PLAIN=plain,
        count=count,
        CHANNELS=channels,
        ROWS=rows,
        COLUMNS=columns,
    )
    return Flow(plain)
