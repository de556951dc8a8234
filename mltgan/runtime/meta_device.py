"""Building modules whose weights a state dict then replaces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# In-place operations. These functions of `nn.init` dispatch to a mode themselves, and the others call the methods.
INITIALIZERS = (
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
    Tensor.normal_,
    Tensor.uniform_,
    Tensor.div_,
)


class _SkipInitialization(TorchFunctionMode):
    """On the meta device, the first initializer imports SymPy, which takes over half a second."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def use_meta_device() -> Iterator[None]:
    """Modules that are built in this context allocate no memory. Load them with `load_state_dict(assign=True)`."""
    with torch.device("meta"), _SkipInitialization():
        yield
