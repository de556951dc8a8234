from functools import partial

import pytest
import torch
from torch.nn import functional

from mltgan.gan.blocks import DuplicatedInputConv, UpsampleConv, apply_glu, initialize_weights


def duplicate_channels(features):
    return torch.cat([features, features], 1)


@pytest.mark.parametrize(
    ("layer_class", "in_channels", "transform_input"),
    [(UpsampleConv, 4, partial(functional.interpolate, scale_factor=2)), (DuplicatedInputConv, 8, duplicate_channels)],
    ids=["upsample", "duplicated_input"],
)
def test_output_and_gradients_equal_those_of_the_reference_convolution(layer_class, in_channels, transform_input):
    torch.manual_seed(0)
    layer = layer_class(in_channels, 6)
    initialize_weights(layer)
    features = torch.randn(3, 4, 5, 5, requires_grad=True)

    output = layer(features)

    expected_output = layer.norm(functional.conv2d(transform_input(features), layer.weight, padding=1))
    torch.testing.assert_close(output, expected_output)
    grad_output = torch.randn_like(output)
    gradients = torch.autograd.grad(output, [features, layer.weight], grad_output)
    expected_gradients = torch.autograd.grad(expected_output, [features, layer.weight], grad_output)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [8, 128])
def test_apply_glu_equals_torch_glu(channels):
    features = torch.randn(2, channels, 3, 3)
    torch.testing.assert_close(apply_glu(features), functional.glu(features, 1))
