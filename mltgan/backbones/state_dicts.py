"""Key conversions for state dicts that other programs wrote."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

StateDict = dict[str, Tensor]
# From a regular expression to its replacement, as `re.sub` takes them.
KeyRenames = Mapping[str, str | Callable[[re.Match[str]], str]]


def rename_keys(state_dict: Mapping[str, Tensor], renames: KeyRenames) -> StateDict:
    """Apply `renames` to every key in order, so that each pattern sees the result of the previous ones."""
    renamed_state_dict = {}
    for key, tensor in state_dict.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        renamed_state_dict[key] = tensor
    return renamed_state_dict


def strip_prefix(state_dict: Mapping[str, Tensor], prefix: str) -> StateDict:
    """Return only the entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}


def add_prefix(state_dict: Mapping[str, Tensor], prefix: str) -> StateDict:
    """Return the entries with `prefix` prepended to every key."""
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def add_missing_batch_counters(state_dict: Mapping[str, Tensor], module: nn.Module) -> StateDict:
    """Add a zero for each BatchNorm `num_batches_tracked` of `module` that `state_dict` lacks.

    Files saved before torch 0.4.1 have no such counters.
    """
    counters = {key: torch.tensor(0) for key in module.state_dict() if key.endswith("num_batches_tracked")}
    return counters | dict(state_dict)
