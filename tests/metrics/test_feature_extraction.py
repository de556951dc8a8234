"""The precision of `FeatureExtractor`, and its part in the cache keys."""

import torch
from support import write_noise_images

from mltgan.data.image_directory import read_image_directory
from mltgan.metrics.feature_extraction import FeatureExtractor
from mltgan.metrics.image_sets import ImageSet
from mltgan.metrics.protocols import build_module_spec


def test_tf32_and_ieee_features_are_cached_separately(monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE", "cache")
    precisions = []
    network = torch.nn.Flatten()
    network.register_forward_hook(lambda *_: precisions.append(torch.backends.cudnn.conv.fp32_precision))
    spec = build_module_spec("pixels", "", 4, lambda: network)
    image_set = ImageSet("", read_image_directory(write_noise_images("images", 2)))
    extractor = FeatureExtractor("cpu")
    assert not extractor.use_tf32_convs
    for use_tf32_convs in (False, True, False, True):
        extractor.use_tf32_convs = use_tf32_convs
        extractor.extract(image_set, [spec])
    assert precisions == ["ieee", "tf32"]
