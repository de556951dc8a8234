"""The metric `clip_score`: the mean of weight * max(cosine, 0) over image-caption pairs (Hessel et al. 2021)."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from PIL import Image
from torch.nn import functional
from torchvision.transforms import functional as transforms

from mltgan.backbones.clip import CLIP_MEAN, CLIP_STD, Clip, ClipImageEncoder
from mltgan.config.built_in_options import ClipScoreOptions
from mltgan.metrics.protocols import FeatureExtractorSpec, NormalizedNetwork
from mltgan.runs.metric_requirements import (
    check_sample_captions,
)
from mltgan.runs.metric_spec import (
    MetricContext,
    MetricResult,
    MetricSpec,
    build_provenance,
)

# Stored in scores.json and part of the feature cache's keys.
CLIP_PREPROCESSING = "Pillow bicubic of the shorter side to {image_size}; center crop; CLIP's scaling"


@dataclass(eq=False)
class ClipScore:
    """Nothing is downloaded until the metric's requirements are met."""

    options: ClipScoreOptions

    @cached_property
    def clip(self) -> Clip:
        """The model that `options` names."""
        return Clip(self.options.model)

    @cached_property
    def extractor_spec(self) -> FeatureExtractorSpec:
        """The spec of the image embeddings."""
        return FeatureExtractorSpec(
            network=self.clip.checkpoint.repository,
            weights_sha256=self.clip.checkpoint.checksum,
            preprocessing=CLIP_PREPROCESSING.format(image_size=self.clip.image_size),
            preprocess=partial(_resize_and_crop, self.clip.image_size),
            build_network=lambda: NormalizedNetwork(ClipImageEncoder(self.clip.model), CLIP_MEAN, CLIP_STD),
        )

    def evaluate(self, context: MetricContext) -> MetricResult:
        """Score each sample with its first caption."""
        samples = context.inputs.samples
        captions = [f"{self.options.prefix} {record.captions[0]}".strip() for record in samples.images.records]
        text_embeddings = self.clip.encode_captions(captions, context.extractor.device_context.device)
        similarities = functional.cosine_similarity(context.sample_features[self.extractor_spec], text_embeddings)
        value = self.options.weight * float(similarities.clamp(min=0).double().mean())

        provenance = build_provenance(context, self.extractor_spec).extend(options=self.options.model_dump())
        if samples.training:
            repository, text_model = self.clip.checkpoint.repository, samples.training.get("text_model", "")
            # CLIP has not seen ImageNet's labels, so only another CLIP is related to it.
            networks = [name for name in (*samples.training["backbones"], text_model) if name != repository]
            provenance = provenance.extend(
                was_used_in_training=text_model == repository,
                related_networks=[name for name in networks if "clip" in name.lower()],
            )
        return MetricResult(value, provenance)


def _resize_and_crop(image_size: int, image: Image.Image) -> np.ndarray:
    resized = transforms.resize(image, image_size, transforms.InterpolationMode.BICUBIC)
    return np.array(transforms.center_crop(resized, image_size))


def build_clip_score_spec(options: ClipScoreOptions) -> MetricSpec:
    """Return the metric's spec. `--metrics all` omits it, because its weights are a large, unpinned download."""
    metric = ClipScore(options)
    return MetricSpec(
        "clip_score",
        None,
        lambda _networks: [metric.extractor_spec],
        (check_sample_captions,),
        metric.evaluate,
        is_implied_by_all=False,
    )
