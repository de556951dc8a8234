"""Contexts in which autograd saves less than a whole activation, for uncompiled float32 training on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from mltgan.layers.sparse_winograd import is_cpu_float32

type TensorLoader = Callable[[], Tensor]

_RECOMPUTE_ATTRIBUTE = "_mltgan_recompute"


def is_eager_cpu_float32_with_grad(features: Tensor) -> bool:
    """Whether autograd records uncompiled float32 operations on `features`, on a CPU."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and is_cpu_float32(features)


def mark_recomputable(tensor: Tensor, recompute: TensorLoader) -> None:
    """Within `recompute_marked_tensors`, let autograd call `recompute` instead of saving `tensor`."""
    setattr(tensor, _RECOMPUTE_ATTRIBUTE, (tensor._version, recompute))


def unmark_recomputable(tensor: Tensor) -> Tensor:
    """Remove any mark, which keeps the inputs of `recompute` in memory, and return `tensor`."""
    if not torch.compiler.is_compiling():
        vars(tensor).pop(_RECOMPUTE_ATTRIBUTE, None)
    return tensor


def recompute_marked_tensors(inputs: Tensor) -> AbstractContextManager[None]:
    """Return a context in which the operations on `inputs` save no tensor that `mark_recomputable` has marked."""

    def pack_tensor(tensor: Tensor) -> TensorLoader:
        version, recompute = getattr(tensor, _RECOMPUTE_ATTRIBUTE, (None, None))
        return recompute if recompute and version == tensor._version else partial(Tensor.detach, tensor.detach())

    return _apply_pack_hook(pack_tensor, inputs)


def save_only_signs(inputs: Tensor) -> AbstractContextManager[None]:
    """Return a context in which an activation is saved as one boolean per value: whether the value is positive.

    That gives the exact gradient of `inputs` through frozen convolutions, pooling and ReLU, and through nothing else.
    """

    def pack_tensor(tensor: Tensor) -> TensorLoader:
        return partial(Tensor.float, tensor > 0) if tensor.requires_grad else tensor.detach

    return _apply_pack_hook(pack_tensor, inputs)


def _apply_pack_hook(pack_tensor: Callable[[Tensor], TensorLoader], inputs: Tensor) -> AbstractContextManager[None]:
    if not is_eager_cpu_float32_with_grad(inputs):
        return nullcontext()
    return saved_tensors_hooks(pack_tensor, lambda load_tensor: load_tensor())
