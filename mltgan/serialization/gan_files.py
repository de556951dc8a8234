"""Saves and loads the files of a GAN run: an encoder file, or a model file with an encoder and a generator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from mltgan.backbones.state_dicts import StateDict
from mltgan.backbones.text_model import FrozenTextModel
from mltgan.backbones.transformers_checkpoint import TransformersCheckpoint
from mltgan.common.errors import UserError, describe_error
from mltgan.config.gan_schema import DiscriminatorConfig, EncoderConfig, GeneratorConfig
from mltgan.config.keys import flatten
from mltgan.config.plugins import get_plugin_checksums
from mltgan.data.split_history import UNKNOWN_HISTORY, SplitHistory
from mltgan.data.subword_vocabulary import SubwordVocabulary
from mltgan.data.vocabulary import Vocabulary
from mltgan.encoder.albef_adapter import AlbefEncoderConfig
from mltgan.encoder.encoder import Encoder
from mltgan.gan.base_generator import BaseGenerator
from mltgan.gan.factory import build_generator
from mltgan.runtime.meta_device import use_meta_device
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.serialization.safetensors_io import (
    load_state_dict,
    load_weights,
    read_metadata,
    save_safetensors,
    translate_load_errors,
)

# Stored: the metadata key that holds the variant and the config sections.
CONFIG_KEY = "settings"
TEXT_MODEL_KEY = "text_model"  # Stored: the reference to a pretrained text model, in a file that has one.


class StoredDiscriminator(NamedTuple):
    """The discriminator in a model file of `train.export_discriminator`. Only fine-tuning reads it."""

    config: DiscriminatorConfig
    state_dict: StateDict


def save_gan_file(
    path: Path,
    encoder: Encoder,
    generator: BaseGenerator | None,
    training: dict[str, Any],
    history: SplitHistory = UNKNOWN_HISTORY,
    discriminator: StoredDiscriminator | None = None,
) -> None:
    """Write a model file, or an encoder file if `generator` is None. `training` is stored as JSON metadata."""
    config_sections = {"variant": encoder.variant, "encoder": encoder.config.model_dump()}
    modules = nn.ModuleDict({"encoder": encoder})
    if generator is not None:
        config_sections["generator"] = generator.config.model_dump()
        modules["generator"] = generator
    tensors = modules.state_dict()
    if discriminator is not None:
        config_sections["discriminator"] = discriminator.config.model_dump()
        tensors |= {f"discriminator.{key}": tensor for key, tensor in discriminator.state_dict.items()}
    if encoder.albef_config is not None:
        config_sections["albef"] = encoder.albef_config.model_dump()
    backbone_state_dict = {f"backbone.{key}": tensor for key, tensor in encoder.backbone_state_dict.items()}
    metadata = {
        CONFIG_KEY: config_sections,
        "training": training,
        "vocabulary": encoder.vocabulary.words,
        "split_underscores": encoder.vocabulary.split_underscores,
        "import_state": encoder.import_state,
    }
    if encoder.text_checkpoint is not None:
        metadata[TEXT_MODEL_KEY] = encoder.text_checkpoint.model_dump()
    # safetensors refuses tensors that share memory, as a plugin's tied weights do.
    state_dict = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
    save_safetensors(path, state_dict | backbone_state_dict, metadata, history)


def load_vocabulary(path: Path) -> Vocabulary:
    """Return the vocabulary of an encoder file or a model file, after verifying any pretrained text model."""
    metadata = read_metadata(path)
    with translate_load_errors(path):
        if TEXT_MODEL_KEY in metadata:
            checkpoint = TransformersCheckpoint(**metadata[TEXT_MODEL_KEY])
            checkpoint.verify_files()
            return SubwordVocabulary(metadata["vocabulary"], FrozenTextModel(checkpoint))
        return Vocabulary(metadata["vocabulary"], metadata["split_underscores"])


def load_encoder(path: Path) -> Encoder:
    """Return the frozen encoder of an encoder file or a model file, on the CPU and in eval mode."""
    metadata = read_metadata(path)
    if "model_config" in metadata:
        raise UserError(f"{path} is an ALBEF or MCB model, which does not generate images. Use it with `mltgan vl`.")
    with translate_load_errors(path):
        config_sections = metadata[CONFIG_KEY]
        vocabulary = load_vocabulary(path)
        config = EncoderConfig(**config_sections["encoder"])
        albef_config = AlbefEncoderConfig(**config_sections["albef"]) if "albef" in config_sections else None
        with _prepare_construction(path, {"encoder": config.model_dump()}) as edited_plugins:
            encoder = Encoder(vocabulary, config, config_sections["variant"], albef_config, metadata["import_state"])
        load_weights(encoder, path, "encoder.", edited_plugins)
        encoder.backbone_state_dict = load_state_dict(path, "backbone.")
    return encoder.eval().requires_grad_(False)


def load_generator(path: Path, text_dim: int) -> BaseGenerator:
    """Return the generator of a model file, on the CPU and in eval mode. `text_dim` is its encoder's width."""
    metadata = read_metadata(path)
    with translate_load_errors(path):
        config_sections = metadata[CONFIG_KEY]
        if "generator" not in config_sections:
            raise UserError(f"{path} is an encoder file, which has no generator. Use the run's model.safetensors.")
        config = GeneratorConfig(**config_sections["generator"])
        with _prepare_construction(path, {"generator": config.model_dump()}) as edited_plugins:
            generator = build_generator(config, text_dim)
        load_weights(generator, path, "generator.", edited_plugins)
    return generator.eval()


def read_discriminator_config(path: Path) -> DiscriminatorConfig | None:
    """Return the config of the discriminator in a model file, or None if it has none."""
    with translate_load_errors(path):
        section = read_metadata(path)[CONFIG_KEY].get("discriminator")
        return DiscriminatorConfig(**section) if section else None


@contextmanager
def _prepare_construction(path: Path, sections: Mapping[str, Any]) -> Iterator[list[str]]:
    """The context in which the modules of config `sections` are built. Raises `UserError` for a missing plugin.

    Yields the plugin components whose source checksum differs from the one that the file records.
    """
    try:
        checksums = get_plugin_checksums(flatten(sections))
    except UserError as error:
        raise UserError(f"{path} needs a plugin: {error}") from error
    if not checksums:
        # The meta device allocates nothing for sizes that the metadata declares and the tensors do not have.
        with use_meta_device():
            yield []
        return
    stored_checksums = read_metadata(path)["training"].get("plugins", {})
    edited_plugins = [name for name, checksum in checksums.items() if stored_checksums.get(name) != checksum]
    # A plugin may hold tensors outside its state dict, which must be real and equal in every load.
    try:
        with fork_seeded_rng(0):
            yield edited_plugins
    except Exception as error:
        raise UserError(f"Building {', '.join(checksums)} for {path} failed. {describe_error(error)}.") from error
