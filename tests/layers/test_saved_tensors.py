import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from mltgan.backbones import inception
from mltgan.layers.batch_norm_glu import apply_batch_norm_glu
from mltgan.layers.saved_tensors import recompute_marked_tensors, unmark_recomputable


@pytest.mark.parametrize(
    ("modify_output", "is_recomputed"),
    [(lambda output: None, True), (lambda output: output.mul_(2), False), (unmark_recomputable, False)],
    ids=["marked", "modified in place", "unmarked"],
)
def test_marked_tensor_is_freed_and_gives_the_same_gradients(modify_output, is_recomputed):
    torch.manual_seed(0)
    features = torch.randn(2, 6, 4, 4, requires_grad=True)
    norm, conv = nn.BatchNorm2d(6), nn.Conv2d(3, 2, 3)

    def run_layers(context):
        hidden = apply_batch_norm_glu(features.clone(), norm)
        modify_output(hidden)
        storage_reference = weakref.ref(hidden.untyped_storage())
        with context:
            loss = conv(hidden).square().sum()
        del hidden
        return storage_reference() is None, torch.autograd.grad(loss, [features, conv.weight])

    is_freed, gradients = run_layers(recompute_marked_tensors(features))

    is_freed_without_context, expected_gradients = run_layers(nullcontext())
    assert (is_freed, is_freed_without_context) == (is_recomputed, False)
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=0)


def test_inception_has_the_same_gradient_when_it_saves_only_signs(monkeypatch):
    torch.manual_seed(0)
    network = inception.Inception(75, None).to(memory_format=torch.channels_last)
    images = torch.randn(2, 3, 64, 64, requires_grad=True)

    def compute_gradient():
        return torch.autograd.grad(sum(features.square().sum() for features in network(images)), images)

    gradient = compute_gradient()

    monkeypatch.setattr(inception, "save_only_signs", lambda inputs: nullcontext())
    torch.testing.assert_close(gradient, compute_gradient(), rtol=0, atol=0)
