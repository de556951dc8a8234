"""The config.yaml files of release 0.2.0, and the keys that it did not let a resumed run change."""

from pathlib import Path

import pytest
from fixtures.format_1 import STORED_RUNS, extract_fixtures, load_expected, run_phase

import mltgan
from mltgan.config import presets
from mltgan.config.fields import get_immutable_phases
from mltgan.config.keys import get_fields, to_flat_config
from mltgan.config.stored import dump_config, read_config_file
from mltgan.runs.resolve_config import resolve_config

EXPECTED_CONFIGS = load_expected()["configs"]

# Written out here, so that the migration's table is not checked against itself.
NEW_NAMES_BY_SECTION = {
    "encoder": {"picture_size": "image_size", "fusion_factor": "mfb_factor"},
    "generator": {"noise_size": "latent_dim", "condition_size": "condition_dim", "words": "max_tokens"},
    "discriminator": {
        "kind": "type",
        "backbone_size": "backbone_image_size",
        "normalisation": "normalization",
        "narrows": "random_projection",
        "sees_pixels": "pixel_head",
        "extra_halvings": "extra_downsampling_layers",
    },
    "pretrain": {
        "words": "max_tokens",
        "decay": "lr_decay",
        "text_gradient_limit": "text_max_grad_norm",
        "distillation": "distillation_weight",
        "momentum": "teacher_ema_decay",
    },
    "train": {
        "words": "max_tokens",
        "paired_share": "image_conditioning_fraction",
        "augment_epochs": "diffaugment_ramp_epochs",
        "average_decay": "ema_decay",
        "average_warmup": "ema_rampup",
        "statistics_batches": "bn_calibration_batches",
        "recompute": "gradient_checkpointing",
    },
    "vl": {
        "words": "max_tokens",
        "picture_size": "image_size",
        "answers": "answer_vocab_size",
        "blind": "text_only",
        "first_rate": "warmup_start_lr",
        "last_rate": "min_lr",
        "decay_epochs": "lr_decay_epochs",
    },
    "albef": {
        "vision": "vision_model",
        "text": "text_model",
        "scratch_width": "random_init_hidden_size",
        "grid": "pooled_grid_size",
        "momentum": "teacher_ema_decay",
        "distillation": "distillation_weight",
        "ramp_epochs": "distillation_ramp_epochs",
        "shortlist": "rerank_top_k",
        "cosine_weight": "rerank_itc_weight",
    },
    "mcb": {
        "resnet": "vision_model",
        "factorised_size": "mfb_output_dim",
        "factorised_root": "mfb_signed_sqrt",
        "projection_rate": "projection_lr_multiplier",
        "pooled_length": "pooling_output_scale",
        "embedding_range": "embedding_init_range",
    },
}
# The keys that release 0.2.0 lacks, with the values at which its runs continue.
ADDED_DATA_VALUES = {
    "data.convert_to_srgb": False,
    "data.read_all_annotations": False,
    "data.keep_uncaptioned": False,
    "trackers": [],
}
ADDED_GAN_VALUES = {
    "pretrain.cuda_graphs": False,
    "train.check_encoder": False,
    "train.snapshot_epochs": 25,
    "train.snapshot_budget_gb": 10,
    "encoder.text_encoder": "bilstm",
    "generator.type": "dynamic_memory",
    "generator.refinement_blocks": [],
    "train.extra_losses": [],
    "train.adversarial_loss": None,
    "train.r1_weight": 0,
    "train.micro_batches": 1,
    "generator.layout_blocks": False,
    "generator.detail_width": None,
    "discriminator.transformer_image_size": None,
    "train.frechet_weight": 0,
    "train.patch_frechet_weight": 0,
    "train.reconstruction_weight": 0,
    "train.reconstruction_steps": 3000,
    "train.orthogonalize_gradients": False,
    "train.export_discriminator": False,
    "discriminator.backbones": ["resnet18"],
    "discriminator.transformer_blocks": None,
    "discriminator.word_weight": 0,
    "train.warmup_steps": 0,
    "train.discriminator_only_steps": 0,
    "train.lr_decay_fraction": 0,
    "train.generator_lr_multiplier": 1,
}
ADDED_ALBEF_VALUES = {"albef.itc_classifier": False, "albef.grounding_method": "itm"}
ADDED_MCB_VALUES = {"mcb.sketch_signed_sqrt": True, "mcb.standardize_inputs": False}
IMMUTABLE_KEYS = {
    "pretrain": """
        seed variant data.test_share data.validation_share data.read_all_annotations pretrain.distillation_weight
        encoder.backbone encoder.backbone_weights encoder.image_size encoder.embedding_size encoder.width
        encoder.dropout encoder.pooling encoder.mfb_factor encoder.sketch_size encoder.text_encoder
        encoder.pretrained.model
    """,
    "train": """
        seed generator.latent_dim generator.condition_dim generator.resolution generator.initial_widths generator.width
        generator.refined_widths generator.residual_blocks generator.channel_gates generator.max_tokens
        generator.type generator.refinement_blocks train.extra_losses
        discriminator.type discriminator.width discriminator.backbone_image_size discriminator.backbone_weights
        discriminator.normalization discriminator.random_projection discriminator.pixel_head
        discriminator.extra_downsampling_layers discriminator.backbones discriminator.transformer_blocks
        discriminator.word_weight generator.layout_blocks generator.detail_width discriminator.transformer_image_size
        train.frechet_weight train.patch_frechet_weight train.reconstruction_weight train.orthogonalize_gradients
    """,
    "vl": """
        seed data.test_share data.validation_share vl.model vl.task vl.image_size vl.answer_vocab_size vl.text_only
        albef.vision_model albef.text_model albef.random_init_hidden_size albef.vision_layers albef.text_layers
        albef.fusion_layers albef.frozen_layers albef.frozen_vision albef.pooled_grid_size albef.projection_size
        albef.queue_size albef.itc_classifier albef.grounding_method data.read_all_annotations
        mcb.vision_model mcb.pooling mcb.sketch_size mcb.mfb_output_dim mcb.embedding_size mcb.lstm_size mcb.dropout
        mcb.glimpses mcb.hidden_size mcb.box_size mcb.mfb_signed_sqrt mcb.projection_lr_multiplier
        mcb.pooling_output_scale mcb.embedding_init_range mcb.sketch_signed_sqrt mcb.standardize_inputs
    """,
}


def get_expected_values(path):
    """Return the values that release 0.2.0 read from the config at `path`, in format 2's terms."""
    values = dict(ADDED_DATA_VALUES)
    for key, value in EXPECTED_CONFIGS[path].items():
        section, _, name = key.rpartition(".")
        new_name = NEW_NAMES_BY_SECTION.get(section, {}).get(name)
        values[f"{section}.{new_name}" if new_name else key] = value
    if values.get("encoder.backbone_weights") == "imported":
        values["encoder.backbone_weights"] = "pretrained"
    if "discriminator.type" in values:
        values["discriminator.backbone_weights"] = None
        values["generator.resolution"] = 16 * 2 ** len(values["generator.initial_widths"])
        values |= ADDED_GAN_VALUES
    values |= {"albef": ADDED_ALBEF_VALUES, "mcb": ADDED_MCB_VALUES}.get(values.get("vl.model"), {})
    if values.get("discriminator.type") == "features":
        values["discriminator.type"] = "projected"
    elif values.get("discriminator.type") == "stages":
        values["discriminator.type"] = "multiscale"
        # The multiscale discriminator does not read these keys, and they take format 2's defaults.
        values["discriminator.normalization"] = "batch"
        values["discriminator.random_projection"] = False
        values["discriminator.pixel_head"] = False
    return values


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        extract_fixtures("configs", *STORED_RUNS)
    return directory


@pytest.mark.parametrize("path", EXPECTED_CONFIGS)
def test_every_config_value_is_loaded_and_survives_saving(fixture_directory, path):
    config = read_config_file(fixture_directory / path)
    assert to_flat_config(config) == get_expected_values(path)

    Path("saved.yaml").write_text(dump_config(config), "utf-8")
    assert read_config_file(Path("saved.yaml")) == config


@pytest.mark.parametrize("path", EXPECTED_CONFIGS)
def test_config_as_preset_gives_the_stored_values(fixture_directory, path):
    expected = get_expected_values(path)
    preset = str(fixture_directory / path)
    overrides = {key: expected[key] for key in ("vl.model", "vl.task") if key in expected}
    config = resolve_config(None, preset, {}, overrides, is_coco=False)
    assert to_flat_config(config) == expected | {"preset": preset}


def test_editing_a_preset_changes_no_stored_run(fixture_directory, monkeypatch):
    # The early run's config.yaml lacks all of these keys but the last.
    edits = {
        "data.zoom": 1.5,
        "encoder.pooling": "mcb",
        "encoder.sketch_size": 64,
        "discriminator.extra_downsampling_layers": 1,
        "pretrain.distillation_weight": 0.5,
        "pretrain.teacher_ema_decay": 0.5,
        "train.diffaugment_ramp_epochs": [1, 2],
        "train.learning_rate": 0.5,
    }
    read_original = presets.read_preset_file
    monkeypatch.setattr(presets, "read_preset_file", lambda preset: read_original(preset) | edits)
    assert to_flat_config(presets.load_gan_preset("tiny")).items() >= edits.items()

    stored_config = read_config_file(fixture_directory / "early/config.yaml")
    for preset in (None, stored_config.preset):
        config = resolve_config(stored_config, preset, {}, {}, is_coco=False)
        assert to_flat_config(config) == get_expected_values("early/config.yaml")


@pytest.mark.parametrize("phase", IMMUTABLE_KEYS)
def test_immutable_keys_are_pinned(phase):
    immutable_keys = {key for key, field in get_fields().items() if phase in get_immutable_phases(field)}
    assert immutable_keys == set(IMMUTABLE_KEYS[phase].split())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("encoder", "data.test_share", 0.2),
        ("projected", "data.validation_share", 0.2),
        ("projected", "discriminator.pixel_head", True),
        ("albef-pretrain", "data.test_share", 0.2),
        ("albef-pretrain", "albef.queue_size", 20),
    ],
)
def test_resuming_refuses_to_change_an_immutable_key(name, key, value):
    extract_fixtures("datasets", name)
    with pytest.raises(mltgan.UserError, match=f"{key} is .*, not {value}"):
        run_phase(STORED_RUNS[name].phase, run_dir=name, dataset="birds", steps=4, set={key: value})
