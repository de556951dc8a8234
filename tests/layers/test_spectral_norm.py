import pytest
import torch
from torch.nn import functional

from mltgan.layers import spectral_norm
from mltgan.layers.spectral_norm import SpectralNormConv2d, run_power_iteration


@pytest.mark.parametrize("use_im2col", [False, True])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (4, 2)])
def test_output_and_gradient_equal_those_of_the_exact_spectral_norm(monkeypatch, use_im2col, kernel_size, stride):
    if use_im2col:
        monkeypatch.setattr(spectral_norm, "IM2COL_MIN_KERNEL_ELEMENTS", 0)
    torch.manual_seed(0)
    layer = SpectralNormConv2d(3, 4, kernel_size, stride)
    features = torch.randn(2, 3, 5, 5)
    for _ in range(300):
        run_power_iteration(layer)

    output = layer(features)

    normalized_kernel = layer.weight / torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
    expected_output = functional.conv2d(features, normalized_kernel, layer.bias, stride, padding=1)
    torch.testing.assert_close(output, expected_output)
    gradient = torch.autograd.grad(output.square().sum(), layer.weight)
    expected_gradient = torch.autograd.grad(expected_output.square().sum(), layer.weight)
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-3, atol=1e-3)
