"""Augment a whole batch at once, on its device. All the randomness is in `draws`, so a CUDA graph can replay it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nin.data.augment_spec import Augmentation


def augment(x: Tensor, draws: Tensor, spec: Augmentation, size: tuple[int, int] | None = None) -> Tensor:
    """`x` is preprocessed already, so a fill of zeros is the mean colour. With a `size`, it is resized as well."""
    # Pixel centres from -1 to 1, as `grid_sample` counts.
    rows, columns = ((2 * torch.arange(side, device=x.device) + 1) / side - 1 for side in size or x.shape[2:])
    is_resized = (len(rows), len(columns)) != x.shape[2:]
    if is_resized or spec.flip or spec.shift or spec.zoom or spec.stretch or spec.rotate:
        affine = draws[:, :6].reshape(-1, 1, 1, 2, 3)
        grid = affine[..., 0] * columns[:, None] + (affine[..., 1] * rows[:, None, None] + affine[..., 2])
        x = F.grid_sample(x, grid, padding_mode=spec.fill, align_corners=False)
    gain, offset, left, right, top, bottom = draws[:, 6:, None, None, None].unbind(1)
    if spec.light:
        x = torch.addcmul(offset, x, gain)
    if spec.cutout:
        x = x.masked_fill((columns > left) & (columns < right) & (rows[:, None] > top) & (rows[:, None] < bottom), 0)
    return x.contiguous(memory_format=torch.channels_last)
