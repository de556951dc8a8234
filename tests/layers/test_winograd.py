"""The Winograd operator, uncompiled. tests/gan/test_fast_paths.py runs its compiled kernels."""

import pytest
import torch
from torch.nn import functional

from mltgan.layers import winograd
from mltgan.layers.winograd import winograd_conv2d

pytestmark = pytest.mark.parametrize("upsample", [False, True])


@pytest.fixture
def features_and_kernel(monkeypatch):
    """The input spans several row blocks, and the height, the width and both channel counts all differ."""
    monkeypatch.setattr(winograd, "TILES_PER_ROW_BLOCK", 6)
    monkeypatch.setattr(winograd, "_compile_row_block_kernel", build_uncompiled_row_block_kernel)
    torch.manual_seed(0)
    features = torch.randn(2, 3, 8, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    return features, torch.randn(5, 3, 3, 3, requires_grad=True)


def build_uncompiled_row_block_kernel(transform, *cache_key):
    return lambda *tensors: winograd._convolve_row_block(transform, *tensors)


def test_output_and_gradients_equal_those_of_conv2d(features_and_kernel, upsample):
    features, kernel = features_and_kernel

    output = winograd_conv2d(features, kernel, upsample)

    conv_input = functional.interpolate(features, scale_factor=2) if upsample else features
    expected_output = functional.conv2d(conv_input, kernel, padding=1)
    torch.testing.assert_close(output, expected_output, rtol=1e-4, atol=1e-4)
    grad_output = torch.randn_like(output)
    gradients = torch.autograd.grad(output, [features, kernel], grad_output)
    expected_gradients = torch.autograd.grad(expected_output, [features, kernel], grad_output)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-4)


def test_fake_kernels_have_the_shapes_and_strides_of_the_real_ones(features_and_kernel, upsample):
    features, kernel = (tensor.detach() for tensor in features_and_kernel)
    grad_output = winograd_conv2d(features, kernel, upsample)
    calls = [
        (winograd_conv2d, (features, kernel, upsample)),
        (winograd._winograd_conv2d_backward, (grad_output, features, kernel, upsample)),
    ]
    for operator, args in calls:
        meta_args = [arg.to("meta") if torch.is_tensor(arg) else arg for arg in args]
        assert list_layouts(operator(*meta_args)) == list_layouts(operator(*args))


def list_layouts(outputs):
    tensors = outputs if isinstance(outputs, tuple) else [outputs]
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
