"""Selects the mixed precision dtype of a device, and disables reduced precision where results must be exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mltgan.config.schema import Precision

MIN_TENSOR_CORE_CAPABILITY = 7  # Volta's major compute capability.


def select_fastest_precision(device: torch.device) -> Precision:
    """Return bfloat16 where it is native, float16 on older GPUs with tensor cores, and float32 elsewhere."""
    if has_native_bfloat16(device):
        return "bfloat16"
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= MIN_TENSOR_CORE_CAPABILITY:
        return "float16"
    return "float32"


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # is_bf16_supported queries the current device.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


@contextmanager
def disable_reduced_precision(device: torch.device, use_tf32_convs: bool = False) -> Iterator[None]:
    """Compute in IEEE float32 without gradients, overriding the caller's autocast and any TF32 defaults.

    With `use_tf32_convs`, cuDNN's convolutions use TF32 on the GPUs that have it.
    """
    backends: Any = torch.backends
    operator_backends = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.rnn,
    ]
    original_precisions = [backend.fp32_precision for backend in operator_backends]
    try:
        for backend in operator_backends:
            backend.fp32_precision = "ieee"
        if use_tf32_convs:
            backends.cudnn.conv.fp32_precision = "tf32"
        with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False), torch.no_grad():
            yield
    finally:
        for backend, precision in zip(operator_backends, original_precisions, strict=True):
            backend.fp32_precision = precision
