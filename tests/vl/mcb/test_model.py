from math import log
from typing import get_args

import pytest
import torch
from torch.nn import functional

from mltgan.config.presets import load_vl_preset
from mltgan.config.vl_schema import PoolingType
from mltgan.layers.contrastive_loss import compute_multi_positive_loss
from mltgan.vl.mcb.model import MultimodalPooling


def build_pooling(**mcb_overrides):
    config = load_vl_preset("paper", "mcb", "vqa", {"mcb": mcb_overrides})
    return MultimodalPooling(config.mcb, (6, 4)).eval()


@pytest.mark.parametrize("pooling_type", get_args(PoolingType))
def test_pooling_returns_unit_vectors_and_has_a_finite_gradient_at_zero(pooling_type):
    pooling = build_pooling(pooling=pooling_type, sketch_size=16)
    pooled = pooling(torch.randn(2, 5, 6), torch.randn(2, 1, 4))
    assert pooled.norm(dim=2).allclose(torch.ones(2, 5))
    zeros = torch.zeros(2, 6, requires_grad=True)
    pooling(zeros, torch.randn(2, 4)).sum().backward()
    assert zeros.grad.isfinite().all()


@pytest.mark.parametrize(("pooling_type", "key"), [("mfb", "mfb_signed_sqrt"), ("mcb", "sketch_signed_sqrt")])
def test_signed_sqrt_changes_only_the_power_normalization(pooling_type, key):
    def compute_pooled(use_signed_sqrt):
        torch.manual_seed(0)
        pooling = build_pooling(pooling=pooling_type, sketch_size=4, **{key: use_signed_sqrt})
        return pooling(torch.randn(2, 6), torch.randn(2, 4))

    without_sqrt = compute_pooled(use_signed_sqrt=False)
    expected = functional.normalize(without_sqrt.sign() * without_sqrt.abs().sqrt())
    torch.testing.assert_close(compute_pooled(use_signed_sqrt=True), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("standardize_inputs", [True, False])
def test_only_standardized_pooling_ignores_an_offset_that_the_batch_shares(standardize_inputs):
    torch.manual_seed(0)
    pooling = build_pooling(sketch_size=16, sketch_signed_sqrt=False, standardize_inputs=standardize_inputs).train()
    pooling.dropout.eval()
    regions, texts = torch.randn(8, 5, 6), torch.randn(8, 1, 4)
    shifted = pooling(regions + 3 * torch.randn(6), texts + 3 * torch.randn(4))
    assert shifted.allclose(pooling(regions, texts), atol=1e-4) == standardize_inputs


def test_box_loss_sums_the_positive_boxes_and_excludes_phrases_without_one():
    scores = torch.tensor([[0.2, 0.3, 0.5], [0.5, 0.5, 0]]).log().requires_grad_()
    is_positive = torch.tensor([[True, True, False], [False, False, False]])
    loss = compute_multi_positive_loss(scores, is_positive)
    loss.backward()
    assert loss.item() == pytest.approx(-log(0.5))
    assert scores.grad[1].tolist() == [0, 0, 0]
