"""`mltgan score`: evaluates generated images."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from torch import nn

from mltgan.common.errors import UserError, import_extra
from mltgan.common.files import PathLike, validate_output_path
from mltgan.common.formatting import format_count
from mltgan.common.metric_format import format_scores
from mltgan.common.paths import expand_path
from mltgan.common.provenance import ImageSetProvenance, Provenance, Scores
from mltgan.config.components import list_component_names
from mltgan.config.overrides import Overrides, flatten_overrides
from mltgan.config.schema import Precision
from mltgan.data.records import Split
from mltgan.metrics.distribution import FeatureStatistics
from mltgan.metrics.feature_extraction import FeatureExtractor, FeaturesBySpec
from mltgan.metrics.fid_statistics import read_statistics, write_statistics
from mltgan.metrics.protocols import DINOV2_SPEC, FeatureExtractorSpec, build_classifier_spec, load_fid_protocol
from mltgan.runs.feature_metric import build_metric_specs
from mltgan.runs.metric_requirements import (
    check_real_images,
)
from mltgan.runs.metric_spec import (
    MetricContext,
    MetricNetworks,
    MetricSpec,
)
from mltgan.runs.score_inputs import (
    RealSetName,
    ReferenceRequest,
    ScoreInputs,
    resolve_directory_inputs,
    resolve_model_inputs,
)
from mltgan.runs.score_samples import SampleRequest
from mltgan.runs.score_store import store_scores
from mltgan.runs.text_metrics import AlbefEmbedder, EncoderEmbedder
from mltgan.runtime import distributed
from mltgan.runtime.memory import disable_malloc_trim
from mltgan.runtime.precision import disable_reduced_precision
from mltgan.serialization.model_paths import parse_snapshot_name

logger = logging.getLogger(__name__)


@distributed.distributed_context()
def score(
    samples: PathLike | None = None,
    *,
    run_dir: PathLike | None = None,
    model: PathLike | None = None,
    training_images: bool = False,
    dataset: PathLike | None = None,
    split: Split = "test",
    count: int | None = None,
    seed: int = 0,
    truncation: float = 1,
    precision: Precision = "auto",
    size: int | None = None,
    real: PathLike | None = None,
    real_set: RealSetName = "center",
    metrics: str | Sequence[str] = "fid,is",
    protocol: str = "dmgan",
    weights: PathLike | None = None,
    classifier: PathLike | nn.Module | None = None,
    judge: PathLike | None = None,
    save_stats: PathLike | None = None,
    save_real_stats: PathLike | None = None,
    device: str | None = None,
    set: Overrides = (),
) -> dict[str, Any]:
    """Score a directory of images or a model. Scores of a run's held-out captions are also stored in its scores.json.

    Args:
        samples: A directory of images, or a run directory. The default is the samples/ of `run_dir`.
        run_dir: The run. The default is the run of `dataset`, or else the newest one.
        model: A run, snapshot or model file whose samples are generated and scored without writing them.
        training_images: Scores random crops of the dataset's training images in place of samples.
        dataset: The source of the real images and the negative captions. The default is the samples' dataset.
        split: The held-out split of `model` and `training_images`.
        count: Their number of images. The default is that of `sample`, or one crop per training image.
        seed: As in `sample`, for `model`.
        truncation: As in `sample`, for `model`.
        precision: As in `sample`, for `model`. It does not affect the metrics' networks.
        size: The side of the crops of `training_images`. The default is the model's resolution, or else 256.
        real: A directory of real images, or an .npz statistics file, to use in place of the held-out split.
        real_set: `center` for one center crop per held-out image, or `dfgan` for up to 10 random crops and flips.
        metrics: Metric names, as a list or separated by commas. `all` selects those that the inputs allow,
            except `clip_score`.
        protocol: The Inception features of FID, KID, precision and recall: `dmgan` or `pytorch-fid`.
        weights: A local copy of pytorch-fid's weights.
        classifier: The classifier for IS: the path of an InceptionV3 state dict, or a module that maps images
            [batch, 3, 299, 299] in [0, 1] to logits.
        judge: An ALBEF run or model that computes `text_match`. It also adds that metric.
        save_stats: A new .npz file for the samples' `mu` and `sigma`.
        save_real_stats: A new .npz file for the real set's `mu` and `sigma`.
        device: A torch device. The default is a GPU, if there is one.
        set: The options of `clip_score` and of plugins' metrics, with keys `metric.NAME.OPTION`.

    Returns:
        A float under each metric's name, how each was computed under `provenance`, and caveats under `notes`.
    """
    requested_names = _parse_metric_names(metrics)
    if judge:
        requested_names.append("text_match")
    names = [name for name in list_component_names("metric") if name in requested_names or "all" in requested_names]
    candidates = build_metric_specs(names, flatten_overrides(set))
    candidates = [spec for spec in candidates if spec.is_implied_by_all or spec.name in requested_names]
    sample_statistics_path = validate_output_path(save_stats, ".npz") if save_stats else None
    real_statistics_path = validate_output_path(save_real_stats, ".npz") if save_real_stats else None
    if (
        sample_statistics_path
        and real_statistics_path
        and sample_statistics_path.resolve() == real_statistics_path.resolve()
    ):
        raise UserError(f"--save-stats and --save-real-stats both name {save_stats}. Pass two files.")
    for path in (real, weights, classifier):
        if isinstance(path, str | os.PathLike) and not expand_path(path).exists():
            raise UserError(f"File or directory not found: {path}")
    # RUN@STEP has no samples directory, so it names a model.
    if samples and not model and _is_snapshot_name(samples):
        samples, model = None, samples
    elif run_dir and not (samples or model) and _is_snapshot_name(run_dir):
        run_dir, model = None, run_dir
    request = SampleRequest(split, count, seed, truncation, precision, size)
    _validate_sample_source(samples, model, training_images, request)
    if real_set not in get_args(RealSetName):
        raise UserError(f"real_set must be {' or '.join(get_args(RealSetName))}, got {real_set!r}.")
    if real and real_set != "center":
        raise UserError("Pass --real or --real-set, not both.")

    albef = AlbefEmbedder(judge) if judge else None
    disable_malloc_trim()
    extractor = FeatureExtractor(device)
    references = {spec.reference for spec in candidates}
    reference = ReferenceRequest(
        real_path=expand_path(real) if real else None,
        real_set=real_set,
        needs_real="real" in references or bool(save_real_stats),
        needs_captions="held_out" in references,
    )
    if model or training_images:
        inputs = resolve_model_inputs(model, run_dir, dataset, reference, request, device, training_images)
    else:
        inputs = resolve_directory_inputs(samples, run_dir, dataset, reference)
    # Rank 0 downloads any weights, and the other ranks then find them on disk.
    fid_protocol = distributed.run_main_process_first(lambda: load_fid_protocol(protocol, weights))
    shares_fid_features = fid_protocol.provides_inception_score and classifier is None
    networks = MetricNetworks(
        protocol=fid_protocol,
        classifier_spec=fid_protocol.spec if shares_fid_features else build_classifier_spec(classifier),
        has_custom_classifier=classifier is not None,
        encoder=_load_model_encoder(candidates, inputs),
        albef=albef,
    )
    if save_real_stats:
        unmet_requirement = check_real_images(inputs, networks)
        if unmet_requirement:
            raise UserError(f"--save-real-stats {unmet_requirement}.")
    metric_specs, skip_notes = _select_metrics(candidates, requested_names, inputs, networks)

    context = _extract_features(
        metric_specs, inputs, networks, extractor, saves_samples=bool(save_stats), saves_real=bool(save_real_stats)
    )
    with disable_reduced_precision(extractor.device_context.device):
        scores = _compute_scores(metric_specs, context, skip_notes)
    distributed.run_on_main_process(
        lambda: _write_outputs(scores, context, sample_statistics_path, real_statistics_path)
    )
    return scores.to_json()


def _is_snapshot_name(name: PathLike) -> bool:
    return parse_snapshot_name(name)[1] is not None


def _validate_sample_source(
    samples: PathLike | None, model: PathLike | None, training_images: bool, request: SampleRequest
) -> None:
    """Raise `UserError` for an option that the source of the images would ignore."""
    if samples and (model or training_images):
        raise UserError("Pass a directory of samples, or else --model or --training-images.")
    default_values = vars(SampleRequest())
    for name, value in vars(request).items():
        is_model_option = bool(model) and not training_images and name != "size"
        is_training_option = training_images and name in ("split", "count", "size")
        if value != default_values[name] and not (is_model_option or is_training_option):
            source = "--training-images" if name == "size" else "the samples of --model"
            raise UserError(f"--{name} applies to {source}. Pass that option, or remove --{name}.")


def _parse_metric_names(metrics: str | Sequence[str]) -> list[str]:
    raw_names = metrics.replace(",", " ").split() if isinstance(metrics, str) else metrics
    names = [name.lower().replace("-", "_") for name in raw_names]
    known_names = list_component_names("metric")
    hint = f"Choose from {', '.join(known_names)}, or all. A plugin's metric needs its --plugin."
    if not names:
        raise UserError(f"--metrics is empty. {hint}")
    for name in names:
        if name != "all" and name not in known_names:
            raise UserError(f"Unknown metric {name!r}. {hint}")
    return names


def _load_model_encoder(metric_specs: Sequence[MetricSpec], inputs: ScoreInputs) -> EncoderEmbedder | None:
    model_path = inputs.samples.model_path
    if model_path is not None and any(spec.uses_model_encoder for spec in metric_specs):
        return EncoderEmbedder(model_path)
    return None


def _select_metrics(
    candidates: Sequence[MetricSpec], requested_names: Sequence[str], inputs: ScoreInputs, networks: MetricNetworks
) -> tuple[list[MetricSpec], list[str]]:
    """Return the metrics that the inputs allow, and a note for each other one that `all` implied.

    A metric that was requested by name is never skipped: it raises `UserError`.
    """
    selected_specs = []
    skip_notes = []
    for spec in candidates:
        unmet_requirement = spec.get_unmet_requirement(inputs, networks)
        if unmet_requirement is None:
            selected_specs.append(spec)
        elif spec.name in requested_names:
            raise UserError(f"{spec.name} {unmet_requirement}.")
        else:
            skip_notes.append(f"{spec.name} is skipped. It {unmet_requirement}.")
            logger.info(f"Note: {skip_notes[-1]}")
    return selected_specs, skip_notes


def _extract_features(
    metric_specs: Sequence[MetricSpec],
    inputs: ScoreInputs,
    networks: MetricNetworks,
    extractor: FeatureExtractor,
    saves_samples: bool,
    saves_real: bool,
) -> MetricContext:
    """Extract the features of all metrics and statistics files, in one pass per image set. This is a collective."""
    sample_specs: list[FeatureExtractorSpec] = []
    real_specs: list[FeatureExtractorSpec] = []
    held_out_specs: list[FeatureExtractorSpec] = []
    for metric_spec in metric_specs:
        specs = metric_spec.get_extractor_specs(networks)
        sample_specs += specs
        if metric_spec.reference == "real":
            real_specs += specs
        elif metric_spec.reference == "held_out":
            held_out_specs += specs
    if saves_samples:
        sample_specs.append(networks.protocol.spec)
    if saves_real:
        real_specs.append(networks.protocol.spec)
    if DINOV2_SPEC in sample_specs:
        import_extra("transformers", "judges")  # A missing extra is reported before any extraction.

    # The real sets come first, because they are smaller and more likely to be rejected.
    real_statistics = None
    real_features: FeaturesBySpec = {}
    held_out_features: FeaturesBySpec = {}
    if inputs.real_statistics_path is not None and real_specs:
        real_statistics = read_statistics(inputs.real_statistics_path, networks.protocol)
    if inputs.real is not None and inputs.real is inputs.held_out:
        real_features = held_out_features = extractor.extract(inputs.real, real_specs + held_out_specs)
    else:
        if inputs.real is not None:
            real_features = extractor.extract(inputs.real, real_specs)
        if inputs.held_out is not None:
            held_out_features = extractor.extract(inputs.held_out, held_out_specs)
    unsorted_features = extractor.extract(inputs.samples.images, sample_specs)
    # IS, KID and the text metrics depend on the order of the samples.
    sorted_images, indices = inputs.samples.images.sort_by_content()
    sample_features = {spec: features[indices] for spec, features in unsorted_features.items()}
    inputs = replace(inputs, samples=replace(inputs.samples, images=sorted_images))
    return MetricContext(
        inputs, networks, extractor, sample_features, real_features, held_out_features, real_statistics
    )


def _compute_scores(metric_specs: Sequence[MetricSpec], context: MetricContext, skip_notes: Sequence[str]) -> Scores:
    values = {}
    provenance = {}
    notes = list(skip_notes)
    for spec in metric_specs:
        result = spec.compute(context)
        values[spec.name] = result.value
        if result.deviation is not None:
            values[f"{spec.name}_deviation"] = result.deviation
        if result.real_value is not None:
            values[f"{spec.name}_real"] = result.real_value
        if result.chance is not None:
            values[f"{spec.name}_chance"] = result.chance
        provenance[spec.name] = result.provenance
        for note in _list_image_set_notes(context.inputs, result.provenance):
            provenance[spec.name] = provenance[spec.name].add_note(note)
        for note in provenance[spec.name].notes:
            if note not in notes:
                notes.append(note)
                logger.info(f"Note: {note}")
    return Scores(values, provenance, notes)


def _list_image_set_notes(inputs: ScoreInputs, provenance: Provenance) -> list[str]:
    notes = list(inputs.samples.notes)
    real = provenance.real
    if real and real.excluded_count:
        notes.append(f"The {real.name} excludes {format_count(real.excluded_count, 'image')} that the model has seen.")
    return notes


def _write_outputs(
    scores: Scores, context: MetricContext, sample_statistics_path: Path | None, real_statistics_path: Path | None
) -> None:
    """Store `scores` in the run, and write the statistics files. No failure to write loses a score."""
    inputs = context.inputs
    if inputs.run:
        samples = inputs.samples
        is_default_sample = samples.split == "test" and not samples.origin.sampling_options
        is_current = is_default_sample and samples.model_path == inputs.run.model_path
        try:
            store_scores(inputs.run.scores_path, scores, is_current)
        except (UserError, OSError) as error:
            logger.warning(f"The scores are not stored. {error}")

    spec = context.networks.protocol.spec
    outputs: list[tuple[Path, FeaturesBySpec, ImageSetProvenance]] = []
    if sample_statistics_path:
        outputs.append((sample_statistics_path, context.sample_features, inputs.samples.images.get_provenance()))
    if real_statistics_path and inputs.real is not None:
        outputs.append((real_statistics_path, context.real_features, inputs.get_real_provenance(inputs.real)))
    for path, features, provenance in outputs:
        try:
            write_statistics(path, FeatureStatistics.from_features(features[spec]), spec, provenance)
        except (UserError, OSError) as error:
            raise UserError(f"{error} The scores are:\n{format_scores(scores.to_json())}") from error
        logger.info(f"Wrote {path}.")
