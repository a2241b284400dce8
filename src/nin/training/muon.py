"""Muon's direction: each gradient matrix with its singular values taken near 1, by Newton-Schulz iteration."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Keller Jordan's quintic: a few rounds take every singular value near 1.
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 4
_MOST_STACKED = 1 << 25  # values; past this, arithmetic on the padding costs more than the launches that it saves


def orthogonalized(matrices: Sequence[Tensor], bf16: bool = False) -> list[Tensor]:
    """A CPU pays for arithmetic and a GPU for launches, so each has its own way. Only the GPU's can use bfloat16."""
    wide = [m.T if m.shape[0] > m.shape[1] else m for m in matrices]
    if _stacks(wide):
        results = _in_one_stack(wide, torch.bfloat16 if bf16 else torch.float32)
    else:
        results = _through_grams(wide)
    return [result.T if m.shape[0] > m.shape[1] else result for m, result in zip(matrices, results, strict=True)]


def _stacks(wide: Sequence[Tensor]) -> bool:
    return wide[0].is_cuda and _stack_shape(wide).numel() <= _MOST_STACKED


def _stack_shape(wide: Sequence[Tensor]) -> torch.Size:
    return torch.Size([len(wide), max(m.shape[0] for m in wide), max(m.shape[1] for m in wide)])


def _in_one_stack(wide: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """All the layers at once, padded to one size. The padding's zeros stay zeros."""
    stack = wide[0].new_zeros(_stack_shape(wide))
    for padded, m in zip(stack, wide, strict=True):
        padded[: m.shape[0], : m.shape[1]] = m
    stack = (stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(_ROUNDS):
        stack = _polynomial(stack @ stack.mT) @ stack
    return [padded[: m.shape[0], : m.shape[1]] for padded, m in zip(stack, wide, strict=True)]


def _through_grams(wide: Sequence[Tensor]) -> list[Tensor]:
    """Iterate on the small Gram matrices, batched by size, and meet each wide matrix only twice."""
    wide = [m / (m.norm() + 1e-12) for m in wide]
    results: dict[int, Tensor] = {}
    for size in {len(m) for m in wide}:
        members = [i for i, m in enumerate(wide) if len(m) == size]
        gram = torch.stack([wide[i] @ wide[i].T for i in members])
        product = None
        for remaining in reversed(range(_ROUNDS)):
            polynomial = _polynomial(gram)
            product = polynomial if product is None else polynomial @ product
            if remaining:
                gram = polynomial @ gram @ polynomial
        assert product is not None
        results |= {i: factor @ wide[i] for i, factor in zip(members, product, strict=True)}
    return [results[i] for i in range(len(wide))]


def _polynomial(gram: Tensor) -> Tensor:
    constant, linear, square = _QUINTIC
    polynomial = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
    polynomial.diagonal(dim1=1, dim2=2).add_(constant)
    return polynomial
