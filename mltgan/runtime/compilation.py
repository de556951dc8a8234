"""Detects whether torch.compile works and helps on this machine."""

import logging

import torch

from mltgan.runtime.device import DeviceContext

logger = logging.getLogger(__name__)

# On an H100, compiling the GAN takes up to four minutes and raises its throughput by about 40%. These repay that.
CUDA_COMPILE_MIN_IMAGES = 1_000_000
CUDA_COMPILE_MIN_MINUTES = 15


def benefits_from_compilation(device_context: DeviceContext) -> bool:
    """In float32 on a CPU, the uncompiled layers are about as fast as compiled ones, and need less memory."""
    return (device_context.device.type, device_context.precision) != ("cpu", "float32")


def can_compile(device: torch.device) -> bool:
    """Compile a small function, and log a warning if that fails.

    Looking for a C++ compiler is not enough: torch.compile also needs Python's headers and a supported Python.
    """
    if device.type == "mps":
        return False
    try:
        compiled_function = torch.compile(lambda values: values.sin() + 1, dynamic=False)
        compiled_function(torch.ones(64, device=device))
    except Exception as error:  # Each missing requirement raises a different exception.
        reason = str(error).strip().partition("\n")[0]
        logger.warning(
            f"torch.compile failed, so training continues in eager mode, which is slower. Installing a C++ compiler "
            f"may fix that. ({reason})"
        )
        return False
    return True
