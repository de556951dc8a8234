from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mltgan.layers.bilinear_pooling import CompactBilinearPooling, CountSketch, FactorizedBilinearPooling, ScaledLinear


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 33), st.integers(0, 99))
def test_mcb_is_the_count_sketch_of_the_outer_product(first_dim, second_dim, output_dim, seed):
    torch.manual_seed(seed)
    pooling = CompactBilinearPooling((first_dim, second_dim), output_dim)
    first = torch.randn(2, 3, first_dim)
    second = torch.randn(2, 1, second_dim)

    signs = torch.outer(pooling.first_sketch.signs, pooling.second_sketch.signs)
    bins = (pooling.first_sketch.bins[:, None] + pooling.second_sketch.bins) % output_dim
    signed_outer_product = first[..., None] * second[..., None, :] * signs
    expected = torch.zeros(2, 3, output_dim).index_add(2, bins.flatten(), signed_outer_product.flatten(2))
    torch.testing.assert_close(pooling.sketch_outer_product(first, second), expected, atol=1e-4, rtol=0)


def test_count_sketch_is_uniform_and_stored_in_the_state_dict():
    torch.manual_seed(0)
    sketch = CountSketch(4000, 4)
    other_sketch = CountSketch(4000, 4)
    inputs = torch.randn(4000)
    assert sketch.bins.bincount().min() > 900
    assert sketch.signs.unique().tolist() == [-1, 1]
    assert not torch.equal(sketch(inputs), other_sketch(inputs))
    other_sketch.load_state_dict(sketch.state_dict())
    assert torch.equal(sketch(inputs), other_sketch(inputs))


def take_adam_step(build_layer):
    """Return a layer's initial output, and the change of that output after one step."""
    torch.manual_seed(0)
    layer = build_layer()
    inputs = torch.randn(3, 6)
    initial_output = layer(inputs)
    initial_output.sum().backward()
    torch.optim.Adam(layer.parameters(), lr=0.1).step()
    return initial_output, layer(inputs) - initial_output


@pytest.mark.parametrize("lr_multiplier", [1, 0.05])
def test_scaled_linear_starts_as_linear_and_scales_the_learning_rate(lr_multiplier):
    output, change = take_adam_step(partial(ScaledLinear, 6, 4, lr_multiplier))
    reference_output, reference_change = take_adam_step(partial(nn.Linear, 6, 4))
    torch.testing.assert_close(output, reference_output)
    torch.testing.assert_close(change, lr_multiplier * reference_change)


def test_mfb_sums_adjacent_products_then_applies_signed_sqrt_and_l2_normalization():
    layer = FactorizedBilinearPooling((2, 2), output_dim=2, factor=2).eval()
    for projection in (layer.first_projection, layer.second_projection):
        projection.weight.data = torch.eye(2).repeat_interleave(2, 0)
        projection.bias.data = torch.zeros(4)
    pooled = layer(torch.tensor([[1.5, 2.0]]), torch.tensor([[3.0, -4.0]]))  # The sums are 9 and -16.
    torch.testing.assert_close(pooled, torch.tensor([[0.6, -0.8]]))
