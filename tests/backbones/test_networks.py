"""The frozen backbones against torchvision's unmodified networks."""

import torch
import torchvision
from support import compute_relative_error
from torch import nn
from torch.nn import functional

from mltgan.backbones.inception import Inception
from mltgan.backbones.pretrained_weights import INCEPTION, RESNET
from mltgan.backbones.resnet import ResNet


def test_inception_matches_torchvision_features_and_gradients():
    reference_network = torchvision.models.inception_v3(aux_logits=False, init_weights=False).eval()
    reference_network.load_state_dict(INCEPTION.load())
    reference_network.fc = nn.Identity()
    expected_regions = []
    reference_network.Mixed_6e.register_forward_hook(lambda _module, _inputs, output: expected_regions.append(output))
    images = 2 * torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0)) - 1
    images.requires_grad_()
    expected_pooled = reference_network(functional.interpolate(images, 299, mode="bilinear", align_corners=True))

    features = Inception(299, INCEPTION.load()).train()(images)

    assert compute_relative_error(features.regions, expected_regions[0]) < 1e-4
    assert compute_relative_error(features.pooled, expected_pooled) < 1e-4
    (actual_gradient,) = torch.autograd.grad(features.pooled.sum(), images)
    (expected_gradient,) = torch.autograd.grad(expected_pooled.sum(), images)
    # A rounding error can flip a ReLU, so the gradients' tolerance is wider.
    assert compute_relative_error(actual_gradient, expected_gradient) < 1e-2


def test_resnet_matches_torchvision_features():
    reference_network = torchvision.models.resnet18().eval()
    reference_network.load_state_dict(RESNET.load())
    reference_network.fc = nn.Identity()
    images = torch.rand(2, 3, 64, 64)
    normalized = torchvision.transforms.functional.normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    features = ResNet(64, RESNET.load())(2 * images - 1)

    assert compute_relative_error(features.pooled, reference_network(normalized)) < 1e-4
