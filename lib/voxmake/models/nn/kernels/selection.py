"""Gives a model's layers the Triton kernels that pass their checks on its GPU, and aligns its vocabulary."""

import logging
from collections.abc import Callable
from functools import cache

import torch

from voxmake.models.nn.attention import RelativeAttention
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.blocks import DepthwiseConv
from voxmake.models.nn.ctc import CtcHead
from voxmake.models.nn.subsampling import Subsampling

log = logging.getLogger(__name__)


def enable_triton_kernels(model: TrainableModel, dtype: torch.dtype) -> None:
    """`dtype` is the half-precision type of the model's products. The model's device must run Triton.

    Triton compiles a kernel for each GPU and layer size, so each such kernel is checked once. The check
    covers gradients too, unless autograd is disabled.
    """
    from voxmake.models.nn.kernels import checks, depthwise_conv, first_conv, relative_attention

    def is_correct(check: Callable[..., None], *sizes: int) -> bool:
        return _run_check(check, model.device, dtype, sizes, torch.is_grad_enabled())

    for module in model.modules():
        if isinstance(module, CtcHead):
            module.pads_vocabulary = True
        elif isinstance(module, DepthwiseConv):
            (kernel_size,) = module.kernel_size
            if kernel_size <= depthwise_conv.MAX_KERNEL_SIZE and is_correct(
                checks.check_depthwise_conv, module.groups, kernel_size
            ):
                module.kernel = depthwise_conv.convolve_depthwise
        elif isinstance(module, RelativeAttention):
            head_count, head_size = module.content_bias.shape
            if head_size <= relative_attention.MAX_HEAD_SIZE and is_correct(
                checks.check_relative_attention, head_count, head_size
            ):
                module.kernel = relative_attention.attend_relative_fused
        elif isinstance(module, Subsampling) and is_correct(
            checks.check_first_conv, module.first_channel_count, module.bin_count
        ):
            module.kernel = first_conv.convolve_first


@cache
def _run_check(
    check: Callable[..., None],
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    has_gradients: bool,
) -> bool:
    try:
        with (
            torch.set_grad_enabled(has_gradients),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            check(device, dtype, *sizes)
    except Exception as error:  # a mismatch, or whatever the compiler raises
        name = check.__name__.removeprefix("check_")
        log.warning("The Triton kernel %s failed its check, so PyTorch's operators are used: %s", name, error)
        return False
    return True
