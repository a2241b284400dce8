"""The layers of the paper, as plain `torch.nn` modules for anyone's network."""

from nin.layers.heads import BlankMap, DenseHead, GlobalAveragePooling, GlobalOddsPooling, dense_to_conv
from nin.layers.maxout import MaxoutConv2d, MaxoutLinear
from nin.layers.mlpconv import MLPConv2d
from nin.layers.preprocessing import ZCA, GlobalContrastNorm, LocalContrastNorm, Standardize
from nin.layers.stem import WhiteningStem
from nin.layers.unshared import UnsharedMLPConv2d

__all__ = [
    "ZCA",
    "BlankMap",
    "DenseHead",
    "GlobalAveragePooling",
    "GlobalContrastNorm",
    "GlobalOddsPooling",
    "LocalContrastNorm",
    "MLPConv2d",
    "MaxoutConv2d",
    "MaxoutLinear",
    "Standardize",
    "UnsharedMLPConv2d",
    "WhiteningStem",
    "dense_to_conv",
]
