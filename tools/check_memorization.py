#!/usr/bin/env python3
"""Check whether a model has memorized its training images, by nearest-neighbor distance in DINOv2's feature space.

The reference is the validation split: real images of the same classes that the model did not train on. Samples that
are much nearer to the training images than those are copies. Horizontal flips count too.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch

from mltgan.metrics.feature_extraction import FeatureExtractor
from mltgan.metrics.image_sets import ImageSet
from mltgan.metrics.protocols import DINOV2_SPEC
from mltgan.runs.score_inputs import ReferenceRequest, resolve_directory_inputs
from mltgan.runs.score_samples import build_split_image_set


def build_flipping_network() -> torch.nn.Module:
    network = DINOV2_SPEC.build_network()
    network.register_forward_pre_hook(lambda _network, inputs: inputs[0].flip(2))  # [batch, height, width, 3]
    return network


FLIPPED_DINOV2_SPEC = replace(DINOV2_SPEC, preprocessing="mirrored", build_network=build_flipping_network)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="a directory from mltgan sample")
    parser.add_argument("--run-dir", help="the run whose dataset and splits to use, if not the samples' run")
    parser.add_argument("--count", type=int, default=200, help="samples to compare")
    parser.add_argument("--device")
    args = parser.parse_args(argv)
    inputs = resolve_directory_inputs(args.samples, args.run_dir, None, ReferenceRequest())
    if inputs.dataset is None or inputs.dataset_name is None:
        parser.error(f"the dataset of {args.samples} is unknown: pass --run-dir")
    samples = inputs.samples
    extractor = FeatureExtractor(args.device)
    train_images = build_split_image_set(inputs.dataset, inputs.dataset_name, "train", samples.image_size, samples.zoom)
    train_features = extractor.extract(train_images, [DINOV2_SPEC])[DINOV2_SPEC]

    def compute_median_distance(images: ImageSet) -> float:
        features_by_spec = extractor.extract(images, [DINOV2_SPEC, FLIPPED_DINOV2_SPEC])
        distances = [torch.cdist(features, train_features).amin(1) for features in features_by_spec.values()]
        return float(torch.stack(distances).amin(0).median())

    sample_images = samples.images
    sample_distance = compute_median_distance(replace(sample_images, records=sample_images.records[: args.count]))
    held_out_distance = compute_median_distance(
        build_split_image_set(inputs.dataset, inputs.dataset_name, "validation", samples.image_size, samples.zoom)
    )
    result = {
        "samples": round(sample_distance, 2),
        "held_out": round(held_out_distance, 2),
        "ratio": round(sample_distance / held_out_distance, 3),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
