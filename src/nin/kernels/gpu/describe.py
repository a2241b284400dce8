"""From modules to the forms, steps and cases that the GPU's kernels take."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nin.kernels.gpu.forms import Case, Conv, Drop, Form, Pool, Statistics, Step, Weights, Window, takes
from nin.kernels.stages import Stage, is_dense, pool_geometry, take_stage

_WIDEST_POOL = 4  # its taps are unrolled
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def take_stages(modules: deque[nn.Module], width: int) -> list[Stage]:
    """Take the longest run of stages from the front. A run begins with a convolution, and a mean ends it."""
    stages: list[Stage] = []
    if type(modules[0]) is not nn.Conv2d:
        return stages
    while (stage := take_stage(modules, width, _suits)).modules:
        stages.append(stage)
        width = stage.width
        if stage.mean:
            break
    return stages


def case_of(stages: Sequence[Stage], x: Tensor) -> Case | None:
    """None if the kernels cannot run these stages on `x`, or if there is nothing to fuse."""
    forms = tuple(_form(stage) for stage in stages)
    if not any(form.relu for form in forms) or not takes(forms, x.shape):
        return None
    weights = {
        (place, name): weight
        for place, stage in enumerate(stages)
        for name, weight in _weights(stage)._asdict().items()
        if weight is not None
    }
    weight_dtype = weights[0, "filters"].dtype
    autocast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocast else weight_dtype
    if x.dtype not in _FLOATS or weight_dtype not in _FLOATS or not (autocast or x.dtype == dtype):
        return None
    running = [kept for stage in stages if stage.norm for kept in (stage.norm.running_mean, stage.norm.running_var)]
    if not all(_is_usual_tensor(tensor, weight_dtype, x.device) for tensor in (*weights.values(), *running)):
        return None

    frozen = tuple(key for key, weight in weights.items() if not weight.requires_grad)
    differentiated = torch.is_grad_enabled() and (x.requires_grad or len(frozen) < len(weights))
    # Training counts even without gradients: a checkpoint's two passes must take one path, to draw one mask.
    training = any(form.measures or form.drops for form in forms)
    learns = differentiated or training
    return Case(
        forms=forms,
        learns=learns,
        frozen=frozen if learns else (),
        dtype=dtype,
        input_dtype=x.dtype,
        weight_dtype=weight_dtype,
        precision="tf32x3" if dtype == torch.float32 and not _cudnn_rounds() else "tf32",
        channels_last=x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last),
        magnitude=round(math.log(x.numel() // x.shape[1], 4)),
    )


def steps_of(stages: Sequence[Stage], case: Case, device: torch.device) -> list[Step]:
    """This draws dropout's seeds."""
    return [_step(place, stage, case.forms[place], device) for place, stage in enumerate(stages)]


def _is_usual_tensor(tensor: Tensor | None, dtype: torch.dtype, device: torch.device) -> bool:
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.dtype == dtype and tensor.device == device and (tensor.ndim > 1 or tensor.is_contiguous())


def _cudnn_rounds() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _suits(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        uneven = module.padding == "same" and any(side % 2 == 0 for side in module.kernel_size)
        return is_dense(module) and not uneven
    if isinstance(module, nn.MaxPool2d):
        return module.dilation == 1 and not module.return_indices and _is_usual(_pool_window(module))
    if isinstance(module, nn.AvgPool2d):
        window = _pool_window(module)
        counts_padding = module.count_include_pad and window.padding != (0, 0)
        return module.divisor_override is None and not counts_padding and _is_usual(window)
    if isinstance(module, nn.Dropout):
        return module.p < 1
    return True


def _is_usual(window: Window) -> bool:
    sides = window.tall, window.wide, window.down, window.across
    narrow_padding = 2 * window.above <= window.tall and 2 * window.beside <= window.wide
    return min(sides) >= 1 and max(sides) <= _WIDEST_POOL and narrow_padding


def _pool_window(pool: nn.MaxPool2d | nn.AvgPool2d) -> Window:
    tall, wide, down, across, above, beside = pool_geometry(pool)
    return Window(tall, wide, down, across, above, beside, pool.ceil_mode)


def _conv_window(conv: nn.Conv2d) -> Window:
    (tall, wide), (down, across) = conv.kernel_size, conv.stride
    if isinstance(conv.padding, str):
        above, beside = (tall // 2, wide // 2) if conv.padding == "same" else (0, 0)
    else:
        above, beside = conv.padding
    return Window(tall, wide, down, across, above, beside)


def _form(stage: Stage) -> Form:
    conv = pool = None
    if stage.conv:
        outputs, inputs = stage.conv.weight.shape[:2]
        conv = Conv(inputs, outputs, _conv_window(stage.conv), stage.conv.bias is not None)
    if stage.pool:
        pool = Pool(_pool_window(stage.pool), isinstance(stage.pool, nn.MaxPool2d))
    return Form(
        conv=conv,
        pool=pool,
        norm=stage.norm is not None,
        measures=stage.norm is not None and stage.norm.training,
        relu=stage.relu is not None,
        drops=stage.dropout is not None and stage.dropout.training and stage.dropout.p > 0,
        mean=stage.mean is not None,
        width=stage.width,
    )


def _weights(stage: Stage) -> Weights:
    weights = Weights()
    if stage.conv:
        weights = weights._replace(filters=stage.conv.weight, bias=stage.conv.bias)
    if stage.norm:
        weights = weights._replace(gamma=stage.norm.weight, beta=stage.norm.bias)
    return weights


def _step(place: int, stage: Stage, form: Form, device: torch.device) -> Step:
    statistics = drop = None
    if norm := stage.norm:
        assert norm.running_mean is not None and norm.running_var is not None
        assert norm.num_batches_tracked is not None and norm.momentum is not None
        statistics = Statistics(norm.running_mean, norm.running_var, norm.num_batches_tracked, norm.momentum, norm.eps)
    if stage.dropout and form.drops:
        drop = Drop(stage.dropout.p, draw_seed(device))
    return Step(place, form, _weights(stage), statistics, drop)


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (1,), device=device)
