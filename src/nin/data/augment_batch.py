"""Augment a whole batch at once, on its device. All the randomness is in `draws`, so a CUDA graph can replay it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nin.data.augment_spec import DRAWS, Augmentation


def augment(x: Tensor, draws: Tensor, spec: Augmentation, size: tuple[int, int] | None = None) -> Tensor:
    """`x` is preprocessed already, so a fill of zeros is the mean colour. With a `size`, it is resized as well."""
    rows, columns = _centres(size or x.shape[2:], x.device)
    is_resized = (len(rows), len(columns)) != x.shape[2:]
    if is_resized or spec.flip or spec.shift or spec.zoom or spec.stretch or spec.rotate:
        affine = draws[:, :6].reshape(-1, 1, 1, 2, 3)
        grid = affine[..., 0] * columns[:, None] + (affine[..., 1] * rows[:, None, None] + affine[..., 2])
        x = F.grid_sample(x, grid, padding_mode=spec.fill, align_corners=False)
    if spec.light:
        gain, offset = draws[:, 6:8, None, None, None].unbind(1)
        x = torch.addcmul(offset, x, gain)
    if spec.cutout:
        x = x.masked_fill(_inside(draws[:, 8:DRAWS], rows, columns), 0)
    return x.contiguous(memory_format=torch.channels_last)


def mix(x: Tensor, labels: Tensor, classes: int, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each image with a box of the one before it, and the share of its area that each class then has."""
    box = _inside(draws[:, DRAWS:], *_centres(x.shape[2:], x.device))
    own = labels if labels.is_floating_point() else (labels[:, None] == torch.arange(classes, device=x.device)).float()
    shares = own.lerp(own.roll(1, 0), box.float().mean((2, 3)))
    return torch.where(box, x.roll(1, 0), x).contiguous(memory_format=torch.channels_last), shares


def _centres(size: Sequence[int], device: torch.device) -> list[Tensor]:
    """Of the rows and of the columns, from -1 to 1, as `grid_sample` counts."""
    return [(2 * torch.arange(side, device=device) + 1) / side - 1 for side in size]


def _inside(boxes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    left, right, top, bottom = boxes[:, :, None, None, None].unbind(1)
    return (columns > left) & (columns < right) & (rows[:, None] > top) & (rows[:, None] < bottom)
