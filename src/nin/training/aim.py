"""Where a backbone's cells really look.

By its geometry, cell `i` is centred on pixel `i * stride`. But pretraining teaches it to look to the right of that and
below, since an image of even size has more room there. Left so, every peak would lean up and to the left.
"""

import numpy as np
import torch

from nin import kernels
from nin.data.dataset import Images
from nin.inference.maps import Placement
from nin.models.card import Grid
from nin.models.fold import folded
from nin.models.model import Model

_IMAGES, _AT_ONCE = 64, 16
_FEWEST_CELLS = 3  # a side. With fewer, every cell is at an edge


def aimed_grid(model: Model, images: Images, device: torch.device) -> Grid:
    """The grid, moved by the median distance from a map's peak to the pixels that the peak depends on."""
    grid, size = model.card.grid, model.card.architecture.size
    assert grid is not None
    if min(size) < _FEWEST_CELLS * grid.stride:
        return grid
    grid = grid.replace(sharp=True)
    frozen, placement = folded(model).to(device), Placement(grid, size, size)
    if model.card.task.background is not None:
        images = images.take(images.labels != model.card.task.background)
    chosen = images.take(np.unique(np.linspace(0, len(images) - 1, _IMAGES).astype(int)))
    leans = []
    for pixels in chosen.batches(_AT_ONCE):
        maps, weights = _peaks_and_sources(frozen, torch.from_numpy(pixels).to(device))
        for values, weight in zip(maps, weights, strict=True):
            if weight.sum() > 0:
                centre = [np.average(np.arange(size[axis]), weights=weight.sum(1 - axis)) for axis in (0, 1)]
                leans.append(np.subtract(centre, placement.peak(values)[::-1]))
    if not leans:
        return grid
    down, right = np.median(leans, 0).clip(-grid.stride / 2, grid.stride / 2).round(1).tolist()
    return grid.replace(offset=(grid.offset[0] + down, grid.offset[1] + right))


def _peaks_and_sources(model: Model, pixels: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each image's highest map, and the squared gradient of that map's peak at each pixel."""
    with torch.enable_grad(), kernels.plain_modules():
        x = model.prepare(pixels).requires_grad_()
        maps = model.network.features(x)
        heights = maps.amax((2, 3))
        if model.card.task.background is not None:
            heights = heights.masked_fill(torch.arange(maps.shape[1]).to(x) == model.card.task.background, -torch.inf)
        peaks, highest = heights.max(1)
        (gradient,) = torch.autograd.grad(peaks.sum(), x)
    return maps.detach()[torch.arange(len(maps)), highest].cpu().numpy(), gradient.square().sum(1).cpu().numpy()
