import torch
from support import compute_relative_error
from torch.nn import functional

from mltgan.layers.attention import compute_attention


def test_bfloat16_attention_matches_the_fused_kernel():
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, 5, 8, requires_grad=True)  # Queries, keys and values.
    output_gradient = torch.randn(2, 2, 5, 8)
    causal_mask = torch.ones(5, 5, dtype=torch.bool).tril()

    actual = compute_attention(*inputs.bfloat16(), causal_mask).float()
    expected = functional.scaled_dot_product_attention(*inputs, is_causal=True)
    assert compute_relative_error(actual, expected) < 0.02

    (actual_gradient,) = torch.autograd.grad(actual, inputs, output_gradient)
    (expected_gradient,) = torch.autograd.grad(expected, inputs, output_gradient)
    assert compute_relative_error(actual_gradient, expected_gradient) < 0.02
