"""State-dict key conversions."""

import torch
from torch import nn

from mltgan.backbones.state_dicts import add_missing_batch_counters, rename_keys


def test_key_renames_apply_in_order_and_accept_callables():
    renames = {r"^stage(\d)": lambda match: f"stages.{int(match[1]) - 1}", r"^stages\.0": "stem"}
    state_dict = {"stage1.weight": torch.zeros(1), "stage2.weight": torch.zeros(1)}
    assert list(rename_keys(state_dict, renames)) == ["stem.weight", "stages.1.weight"]


def test_only_missing_batch_counters_are_added():
    module = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    state_dict = add_missing_batch_counters({"0.num_batches_tracked": torch.tensor(7)}, module)
    assert state_dict == {"0.num_batches_tracked": 7, "1.num_batches_tracked": 0}
