"""The model card that `push` uploads. It is shared, so no value keeps its directories."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from mltgan.common.metric_format import format_provenance, format_score, get_metric_title
from mltgan.common.paths import OUTPUT_MARKER
from mltgan.common.provenance import Scores
from mltgan.common.score_files import read_score_entries
from mltgan.common.tables import Table, escape_markdown, format_markdown
from mltgan.config.keys import FlatConfig, flatten, to_flat_config
from mltgan.config.overrides import LENGTH_UNITS
from mltgan.config.settings import format_setting, select_settings
from mltgan.serialization.gan_files import CONFIG_KEY
from mltgan.serialization.model_paths import find_owning_run, get_model_run
from mltgan.serialization.safetensors_io import read_metadata, read_split_history

PROVENANCE_TITLES = {
    "seed": "Seed",
    "backbones": "Pretrained networks used in training",
    "origin_sha256": "SHA-256 of the base model",
    "plugins": "Plugins, with the SHA-256 of their source",
    "versions": "Software",
}
LENGTH_KEYS = [f"train.{unit}" for unit in LENGTH_UNITS]  # The run's target, which a snapshot has not reached.


def build_model_card(path: Path, checksum: str, image_size: int, is_unconditional: bool, repository: str) -> str:
    """Return the README.md of the model file at `path`, whose SHA-256 is `checksum`.

    The dataset's name, the training settings and the scores come from the run that holds the file, if any.
    """
    metadata = read_metadata(path)
    training = metadata["training"]
    run = find_owning_run(path)
    settings = select_settings(to_flat_config(run.load_config())) if run else {}
    settings |= flatten(metadata[CONFIG_KEY] | {"data": training["data"]})
    data_values = {"Dataset": Path(settings.pop("dataset")).name if run else "not recorded"}
    for split, fingerprints in read_split_history(path).fingerprints.items():
        if len(fingerprints):
            data_values[f"Images of the {split} split, including any base model's"] = f"{len(fingerprints):,}"
    all_scores = read_score_entries(get_model_run(path).scores_path)
    own_scores = [scores for scores in all_scores if scores.provenance and scores.samples.model_sha256 == checksum]
    provenance = {title: training[key] for key, title in PROVENANCE_TITLES.items() if training.get(key) is not None}

    environment = jinja2.Environment(loader=jinja2.PackageLoader("mltgan.inference", ""))
    environment.filters["escape_markdown"] = escape_markdown
    return environment.get_template("model_card.md").render(
        marker=OUTPUT_MARKER,
        repository=repository,
        is_unconditional=is_unconditional,
        image_size=image_size,
        step=training["step"],
        scores=_format_scores(own_scores),
        notes=dict.fromkeys(note for scores in own_scores for note in _list_notes(scores)),
        data=_format_values(data_values),
        settings=_format_values(_remove_unused_settings(settings)),
        provenance=_format_values({"SHA-256 of model.safetensors": checksum} | provenance),
    )


def _remove_unused_settings(settings: FlatConfig) -> FlatConfig:
    return {key: value for key, value in settings.items() if value is not None and key not in LENGTH_KEYS}


def _list_notes(scores: Scores) -> list[str]:
    return [note for provenance in scores.provenance.values() for note in provenance.notes]


def _format_scores(all_scores: list[Scores]) -> str:
    rows = []
    for scores in all_scores:
        for name, provenance in scores.provenance.items():
            method = f"{format_provenance(provenance)}; {provenance.samples.size} pixels"
            rows.append([get_metric_title(name).text, format_score(scores.values, name), method])
    return format_markdown(Table([["Metric", "Value", "Method"], *rows])) if rows else ""


def _format_values(values: Mapping[str, Any]) -> str:
    return format_markdown(Table([["Name", "Value"], *([key, format_setting(value)] for key, value in values.items())]))
