"""The built-in metrics of `score`, one `MetricSpec` each.

config/components.py registers them, and feature_metric.py has the base class of a user's metric. The titles are in
common/metric_format.py because `--help` lists them without importing torch.
"""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from mltgan.backbones.pretrained_weights import MINILM
from mltgan.common.provenance import Provenance
from mltgan.metrics.distribution import (
    IS_SPLIT_COUNT,
    FeatureStatistics,
    compute_frechet_distance,
    compute_inception_score,
    compute_kid,
    compute_manifold_coverage,
)
from mltgan.metrics.fid_statistics import FEATURE_DIM
from mltgan.metrics.protocols import DINOV2_SPEC, FeatureExtractorSpec, FidProtocol
from mltgan.metrics.retrieval import NEGATIVE_COUNT, compute_pairwise_accuracy, compute_r_precision
from mltgan.runs.metric_requirements import (
    check_captions,
    check_distinct_images,
    check_model_encoder,
    check_neighbor_count,
    check_real_images,
    check_real_set,
)
from mltgan.runs.metric_spec import (
    MetricContext,
    MetricNetworks,
    MetricResult,
    MetricSpec,
    build_provenance,
    build_real_provenance,
)
from mltgan.runs.split_history import count_seen_images
from mltgan.runs.text_metrics import (
    CcaEmbedder,
    Embedder,
    RetrievalMetric,
    TextScores,
    compute_text_scores,
)

SMALL_IS_IMAGE_COUNT = 1000


def _evaluate_fid(context: MetricContext) -> MetricResult:
    spec = context.networks.protocol.spec
    sample_features = context.sample_features[spec]
    if context.real_statistics is None:
        real_statistics = FeatureStatistics.from_features(context.real_features[spec])
    else:
        real_statistics = context.real_statistics.statistics
    value = compute_frechet_distance(real_statistics, FeatureStatistics.from_features(sample_features))

    provenance = _build_inception_provenance(context)
    min_count = min(len(sample_features), build_real_provenance(context).count or FEATURE_DIM)
    if min_count < FEATURE_DIM:
        provenance = provenance.add_note(
            f"The sample is small: a set of {min_count:,} images biases FID upward. Compare equal counts only."
        )
    return MetricResult(value, provenance)


def _evaluate_kid(context: MetricContext) -> MetricResult:
    spec = context.networks.protocol.spec
    mean, std = compute_kid(context.real_features[spec], context.sample_features[spec])
    return MetricResult(mean, _build_inception_provenance(context), deviation=std)


def _evaluate_precision(context: MetricContext) -> MetricResult:
    sample_features, real_features = _move_inception_features(context)
    value = compute_manifold_coverage(sample_features, reference=real_features)
    return MetricResult(value, _build_inception_provenance(context))


def _evaluate_recall(context: MetricContext) -> MetricResult:
    sample_features, real_features = _move_inception_features(context)
    value = compute_manifold_coverage(real_features, reference=sample_features)
    return MetricResult(value, _build_inception_provenance(context))


def _move_inception_features(context: MetricContext) -> tuple[Tensor, Tensor]:
    """Return the features of the samples and of the real images on the device."""
    spec = context.networks.protocol.spec
    device = context.extractor.device_context.device
    return context.sample_features[spec].to(device), context.real_features[spec].to(device)


def _evaluate_fd_dinov2(context: MetricContext) -> MetricResult:
    real_statistics = FeatureStatistics.from_features(context.real_features[DINOV2_SPEC])
    sample_statistics = FeatureStatistics.from_features(context.sample_features[DINOV2_SPEC])
    provenance = build_provenance(context, DINOV2_SPEC).extend(protocol="dinov2", real=build_real_provenance(context))
    return MetricResult(compute_frechet_distance(real_statistics, sample_statistics), provenance)


def _evaluate_inception_score(context: MetricContext) -> MetricResult:
    spec = context.networks.classifier_spec
    protocol = context.networks.protocol
    logits = context.sample_features[spec]
    provenance = build_provenance(context, spec)
    if spec is protocol.spec:
        # The reference implementation (Salimans et al. 2016) omits the classifier's bias.
        logits = logits @ protocol.load_classifier_weight().float().T
        provenance = _add_protocol(provenance, protocol).add_note(
            "IS uses TensorFlow's ImageNet classifier, as published COCO values do. Published CUB values do not."
        )
    elif context.networks.has_custom_classifier:
        provenance = provenance.extend(was_used_in_training=None, related_networks=None)
    else:
        provenance = provenance.add_note(
            "IS uses torchvision's ImageNet classifier, so it is not comparable with published CUB or COCO values."
        )
    split_count = max(1, min(IS_SPLIT_COUNT, len(logits) // 2))  # A split of one image always scores 1.
    if len(logits) < SMALL_IS_IMAGE_COUNT:
        provenance = provenance.add_note(
            f"IS cannot exceed the size of its splits, here {math.ceil(len(logits) / split_count)}, so "
            f"{len(logits)} images bias it downward. Compare equal counts only."
        )
    mean, std = compute_inception_score(logits, split_count)
    return MetricResult(mean, provenance.extend(splits=split_count), deviation=std if split_count > 1 else None)


def _evaluate_r_precision(context: MetricContext) -> MetricResult:
    encoder = context.networks.encoder
    assert encoder is not None
    provenance = build_provenance(context, encoder.spec).extend(was_used_in_training=True)
    provenance = provenance.add_note(
        "R-precision uses the model's own encoder, which biases it upward. text_match is independent."
    )
    scores, provenance = _evaluate_text_metric(context, compute_r_precision, encoder, provenance)
    if scores.r_precision_chance > 100 / (1 + NEGATIVE_COUNT):
        provenance = provenance.add_note(
            f"There are fewer than {NEGATIVE_COUNT} negative captions, so the chance level of R-precision is "
            f"{scores.r_precision_chance:.1f}%, not 1%, and it is not comparable with published values."
        )
    return MetricResult(scores.samples, provenance, real_value=scores.held_out, chance=scores.r_precision_chance)


def _evaluate_text_match(context: MetricContext) -> MetricResult:
    inputs = context.inputs
    assert inputs.dataset is not None
    albef = context.networks.albef
    embedder = albef or CcaEmbedder(inputs.dataset, inputs.samples, context.extractor)
    if albef is None:
        provenance = build_provenance(context, DINOV2_SPEC)
        provenance = provenance.extend(text_network=MINILM.repository, text_weights_sha256=MINILM.sha256)
    else:
        provenance = build_provenance(context, albef.spec)
        sampling_options = provenance.samples.sampling_options or {}
        if sampling_options.get("judge_sha256") == albef.spec.weights_sha256:
            provenance = provenance.add_note("This ALBEF also selected the samples, which biases the score upward.")
        leaked_count = count_seen_images(albef.scorer.path, inputs.dataset, inputs.samples.split)
        if leaked_count:
            provenance = provenance.add_note(
                f"This ALBEF was trained on {leaked_count:,} of the {inputs.samples.split} images. "
                "Train it on the same split."
            )
    scores, provenance = _evaluate_text_metric(context, compute_pairwise_accuracy, embedder, provenance)
    return MetricResult(scores.samples, provenance, real_value=scores.held_out)


def _evaluate_text_metric(
    context: MetricContext, metric: RetrievalMetric, embedder: Embedder, provenance: Provenance
) -> tuple[TextScores, Provenance]:
    held_out = context.inputs.held_out
    assert held_out is not None
    records = context.inputs.samples.images.records
    features = context.sample_features
    if context.inputs.samples.is_training_split and isinstance(embedder, CcaEmbedder):
        indices = [index for index, record in enumerate(records) if record.image.digest not in embedder.fitted_digests]
        records = [records[index] for index in indices]
        features = {spec: features[spec][indices] for spec in embedder.SPECS}
        provenance = provenance.add_note(
            f"Text match is of the {len(records):,} crops whose images its CCA was not fitted to."
        )
    scores = compute_text_scores(metric, embedder, records, features, held_out, context.held_out_features)
    return scores, provenance.extend(real=context.inputs.get_real_provenance(held_out))


def _build_inception_provenance(context: MetricContext) -> Provenance:
    protocol = context.networks.protocol
    provenance = build_provenance(context, protocol.spec).extend(real=build_real_provenance(context))
    return _add_protocol(provenance, protocol)


def _add_protocol(provenance: Provenance, protocol: FidProtocol) -> Provenance:
    provenance = provenance.extend(protocol=protocol.name)
    if protocol.has_reference_weights:
        return provenance
    return provenance.add_note(
        f"These are not the weights that {protocol.name} released, so the scores are not comparable."
    )


def _get_inception_specs(networks: MetricNetworks) -> Sequence[FeatureExtractorSpec]:
    return [networks.protocol.spec]


def _get_encoder_specs(networks: MetricNetworks) -> Sequence[FeatureExtractorSpec]:
    assert networks.encoder is not None
    return [networks.encoder.spec]


def _get_text_match_specs(networks: MetricNetworks) -> Sequence[FeatureExtractorSpec]:
    return [networks.albef.spec] if networks.albef else CcaEmbedder.SPECS


_MANIFOLD_REQUIREMENTS = (check_distinct_images, check_neighbor_count)

# The factories that config/components.py names.
build_fid_spec = partial(MetricSpec, "fid", "real", _get_inception_specs, (check_real_set,), _evaluate_fid)
build_is_spec = partial(
    MetricSpec, "is", None, lambda networks: [networks.classifier_spec], (), _evaluate_inception_score
)
build_kid_spec = partial(MetricSpec, "kid", "real", _get_inception_specs, (check_distinct_images,), _evaluate_kid)
build_precision_spec = partial(
    MetricSpec, "precision", "real", _get_inception_specs, _MANIFOLD_REQUIREMENTS, _evaluate_precision
)
build_recall_spec = partial(
    MetricSpec, "recall", "real", _get_inception_specs, _MANIFOLD_REQUIREMENTS, _evaluate_recall
)
build_fd_dinov2_spec = partial(
    MetricSpec, "fd_dinov2", "real", lambda _networks: [DINOV2_SPEC], (check_real_images,), _evaluate_fd_dinov2
)
build_r_precision_spec = partial(
    MetricSpec,
    "r_precision",
    "held_out",
    _get_encoder_specs,
    (check_captions, check_model_encoder),
    _evaluate_r_precision,
    uses_model_encoder=True,
)
build_text_match_spec = partial(
    MetricSpec, "text_match", "held_out", _get_text_match_specs, (check_captions,), _evaluate_text_match
)
