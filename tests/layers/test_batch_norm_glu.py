import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from mltgan.layers import batch_norm_glu
from mltgan.layers.batch_norm_glu import apply_batch_norm_glu


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_output_gradients_and_running_statistics_equal_those_of_batch_norm_and_glu(monkeypatch, memory_format):
    monkeypatch.setattr(batch_norm_glu, "ELEMENTS_PER_CHUNK", 100)
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(6)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    reference_norm = copy.deepcopy(norm)
    features = (2 * torch.randn(3, 6, 4, 5) + 1).contiguous(memory_format=memory_format).requires_grad_()

    output = apply_batch_norm_glu(features.clone(), norm)

    expected_output = functional.glu(reference_norm(features), 1)
    torch.testing.assert_close(output, expected_output)
    torch.testing.assert_close(norm.state_dict(), reference_norm.state_dict())
    grad_output = torch.randn(output.shape)
    expected_gradients = torch.autograd.grad(expected_output, [features, *reference_norm.parameters()], grad_output)
    for retain_graph in (True, False):
        gradients = torch.autograd.grad(output, [features, *norm.parameters()], grad_output, retain_graph=retain_graph)
        torch.testing.assert_close(gradients, expected_gradients)
