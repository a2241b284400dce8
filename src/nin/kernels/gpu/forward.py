"""Which kernels a run of stages needs, in order.

Only a layer's raw product reaches memory. Its bias or its batch norm, and its ReLU, wait for its next reader.
"""

from collections.abc import Sequence

from torch import Tensor

from nin.kernels.gpu import library, norm, product
from nin.kernels.gpu.forms import NO_POOL, Step
from nin.kernels.gpu.mean import mean
from nin.kernels.gpu.pooling import pool
from nin.kernels.gpu.tape import Maps, Tape


def forward(x: Tensor, steps: Sequence[Step], tape: Tape) -> Tensor:
    """The first stage has a convolution, and only the last may have a mean."""
    maps, place = Maps(x), 0
    while place < len(steps):
        conv = steps[place].form.conv
        if conv is None:
            sums = None
        elif product.fits(conv, tape):
            if not conv.window.is_point:
                maps = _activated(maps, place, tape)
            chain = steps[place : place + product.chain_length(steps[place:], tape)]
            maps, sums = product.multiply(maps, chain, tape)
            place = chain[-1].place
        else:
            plain = _activated(maps, place, tape)
            maps, sums = Maps(library.convolve(plain.values, steps[place], tape)), None
        maps = _after_convolution(maps, sums, steps[place], tape)
        place += 1
    last = steps[-1]
    if last.form.mean:
        return mean(maps, last.place, tape)
    return _activated(maps, place, tape).values


def _activated(maps: Maps, place: int, tape: Tape) -> Maps:
    """The maps that the stage at `place` reads, with nothing left to apply. That work belongs to the stage before."""
    return pool(maps, place - 1, tape)[0]


def _after_convolution(maps: Maps, sums: Tensor | None, step: Step, tape: Tape) -> Maps:
    """The rest of a stage: its pooling, its bias or batch norm, its ReLU and its dropout."""
    form = step.form
    rectified = form.conv is not None and maps.relu
    activates = not rectified and (form.relu or step.weights.bias is not None)
    if not activates:
        if form.pool or step.drop:
            maps, _ = pool(maps, step.place, tape, form.pool or NO_POOL, step.drop)
        return maps
    if sums is None:
        maps, sums = pool(maps, step.place, tape, form.pool or NO_POOL, measure=form.measures)
    if form.norm:
        maps = norm.normalize(maps.values, sums, step, tape)
    else:
        maps = norm.shift(maps.values, step, tape)
    if step.drop:
        maps, _ = pool(maps, step.place, tape, drop=step.drop)
    return maps
