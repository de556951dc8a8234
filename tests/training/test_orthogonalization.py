"""`train.orthogonalize_gradients`, against the singular value decomposition."""

import pytest
import torch
from torch import nn

from mltgan.training.orthogonalization import orthogonalize_gradients, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (12, 12)])
@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_singular_vectors_stay_and_singular_values_approach_one(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = scale * left * torch.logspace(0, -2, 12) @ right
    core = left.T @ orthogonalize_matrix(matrix) @ right.T
    assert core.diagonal().min() > 0.6
    assert core.diagonal().max() < 1.3
    torch.testing.assert_close(core, core.diagonal().diag(), atol=0.01, rtol=0)


def test_low_rank_and_zero_matrices_keep_their_rank():
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(torch.randn(64, 2) @ torch.randn(2, 300)))
    assert singular_values[1] > 0.6
    assert singular_values[2] < 0.01
    assert not orthogonalize_matrix(torch.zeros(8, 8)).any()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_hook_changes_only_the_gradients_of_large_matrices(memory_format):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Conv2d(16, 3, 1)).to(memory_format=memory_format)
    network(torch.randn(8, 4, 6, 6)).square().sum().backward()
    expected_gradients = [parameter.grad.clone() for parameter in network.parameters()]
    expected_gradients[0] = orthogonalize_matrix(expected_gradients[0].flatten(1)).view(16, 4, 3, 3)
    orthogonalize_gradients(torch.optim.SGD([*network.parameters(), nn.Parameter(torch.ones(8, 8))]))
    actual_gradients = [parameter.grad for parameter in network.parameters()]
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=0)
