import pytest
import torch
from torch.nn import functional

from mltgan.layers.average_pooling import apply_padded_avg_pool


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("kernel_size", [2, 3], ids=["generator", "inception"])
def test_output_and_gradient_equal_those_of_a_box_filter(kernel_size, memory_format):
    torch.manual_seed(0)
    channels = 3
    features = torch.randn(2, channels, 5, 4).contiguous(memory_format=memory_format).requires_grad_()

    output = apply_padded_avg_pool(features, kernel_size, stride=1, padding=1)

    box_kernel = torch.full((channels, 1, kernel_size, kernel_size), 1 / kernel_size**2)
    expected_output = functional.conv2d(features, box_kernel, padding=1, groups=channels)
    torch.testing.assert_close(output, expected_output)
    grad_output = torch.randn_like(output)
    gradient = torch.autograd.grad(output, features, grad_output)
    expected_gradient = torch.autograd.grad(expected_output, features, grad_output)
    torch.testing.assert_close(gradient, expected_gradient)
