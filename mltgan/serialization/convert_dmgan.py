"""Converts the released checkpoints of DM-GAN and AttnGAN. The architecture is inferred from the tensors' shapes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from mltgan.backbones.inception import Inception
from mltgan.backbones.pretrained_weights import read_state_dict
from mltgan.backbones.state_dicts import KeyRenames, add_missing_batch_counters, rename_keys
from mltgan.common.errors import UserError
from mltgan.common.safe_pickle import load_pickle
from mltgan.config.presets import load_gan_preset
from mltgan.data.vocabulary import Vocabulary
from mltgan.encoder.encoder import Encoder, ImportState
from mltgan.gan.generator import Generator

TEXT_ENCODER_KEY_RENAMES: KeyRenames = {
    r"^encoder\.": "embedding.",
    r"^rnn\.(.*)_reverse$": r"sequence_encoder.backward_lstm.\1",
    r"^rnn\.": "sequence_encoder.forward_lstm.",
}
IMAGE_ENCODER_KEY_RENAMES: KeyRenames = {
    r"^emb_features": "region_projection",
    r"^emb_cnn_code": "global_projection",
}
GENERATOR_KEY_RENAMES: KeyRenames = {
    r"^ca_net\.fc": "conditioning_augmentation.linear",
    r"^h_net1\.fc\.0": "initial_stage.linear",
    r"^h_net1\.fc\.1": "initial_stage.norm",
    r"^h_net1\.upsample(\d)": lambda match: f"initial_stage.blocks.{int(match[1]) - 1}",
    r"^h_net(\d)": lambda match: f"refinement_stages.{int(match[1]) - 2}",
    r"^img_net(\d)\.img\.0": lambda match: f"to_rgb.{int(match[1]) - 1}",
    r"\.(blocks\.\d|upsample)\.1\.": r".\1.conv.",
    r"\.(blocks\.\d|upsample)\.2\.": r".\1.conv.norm.",
    r"\.residual\.": ".residual_blocks.",
    r"\.block\.0": ".conv1",
    r"\.block\.1": ".conv1.norm",
    r"\.block\.3": ".conv2",
    r"\.block\.4": ".conv2.norm",
    r"\.A\.": ".memory.word_gate.",
    r"\.B\.": ".memory.image_gate.",
    r"\.M_w\.0": ".memory.word_content",
    r"\.M_r\.0": ".memory.image_content",
    r"\.(key|value|response_gate)\.0": r".memory.\1",
}

# The other keys of an image encoder file are Inception's.
IMAGE_PROJECTION_KEYS = ("emb_features.weight", "emb_cnn_code.weight", "emb_cnn_code.bias")
ATTNGAN_GENERATOR_KEY = "h_net2.att.conv_context.weight"
RESIDUAL_BLOCK_KEY = re.compile(r"h_net2\.residual\.\d+\.block\.0\.weight")
# Of the released generators, only COCO's has this many blocks. It is sampled with a lower generator.max_tokens.
COCO_RESIDUAL_BLOCK_COUNT = 3


def load_converted_state_dict(module: nn.Module, state_dict: Mapping[str, Tensor], renames: KeyRenames) -> None:
    """Load a released `state_dict` into `module`. Raises `KeyError` for a key that `module` does not have."""
    module_state_dict = module.state_dict()
    converted_state_dict = rename_keys(state_dict, renames)
    for key, tensor in converted_state_dict.items():
        # The released code stores some linear layers as 1x1 convolutions.
        if module_state_dict[key].ndim == 2:
            converted_state_dict[key] = tensor.flatten(1)
    module.load_state_dict(add_missing_batch_counters(converted_state_dict, module))


def import_encoder(text_encoder_path: Path, vocabulary_path: Path, image_encoder_path: Path | None) -> Encoder:
    """Convert a text encoder, its captions.pickle and, optionally, its image encoder. The variant is `dm-gan`."""
    vocabulary = _read_vocabulary(vocabulary_path)
    state_dict = read_state_dict(text_encoder_path)
    with _translate_format_errors(text_encoder_path, "a DM-GAN or AttnGAN text encoder"):
        vocab_size, embedding_size = state_dict["encoder.weight"].shape
        if vocab_size != len(vocabulary):
            raise UserError(
                f"{text_encoder_path} has {vocab_size:,} words, but {vocabulary_path} has {len(vocabulary):,}. "
                "Pass the captions.pickle that the encoder was trained with."
            )
        lstm_hidden_size = state_dict["rnn.weight_hh_l0"].shape[1]
        overrides = {"embedding_size": embedding_size, "width": 2 * lstm_hidden_size}
        config = load_gan_preset("paper", {"encoder": overrides})
        import_state: ImportState = "complete" if image_encoder_path else "text_only"
        encoder = Encoder(vocabulary, config.encoder, "dm-gan", import_state=import_state)
        load_converted_state_dict(encoder.text, state_dict, TEXT_ENCODER_KEY_RENAMES)
    if image_encoder_path:
        _load_image_encoder(encoder, image_encoder_path, text_encoder_path)
    else:
        # Random values would make the file and its checksum differ between two imports of the same input.
        for parameter in encoder.image.parameters():
            nn.init.zeros_(parameter)
    return encoder


def import_generator(path: Path, text_dim: int) -> Generator:
    """Convert a DM-GAN generator (netG), whose text encoder has the output dimension `text_dim`."""
    state_dict = read_state_dict(path)
    if ATTNGAN_GENERATOR_KEY in state_dict:
        raise UserError(
            f"{path} is an AttnGAN generator, which has no dynamic memory. "
            "Remove --generator to import only the encoders."
        )
    with _translate_format_errors(path, "a DM-GAN generator for this text encoder"):
        condition_dim = len(state_dict["ca_net.fc.weight"]) // 4
        residual_block_count = len([key for key in state_dict if RESIDUAL_BLOCK_KEY.fullmatch(key)])
        overrides = {
            "condition_dim": condition_dim,
            "latent_dim": state_dict["h_net1.fc.0.weight"].shape[1] - condition_dim,
            "initial_widths": [state_dict[f"h_net1.upsample{index}.1.weight"].shape[1] for index in (1, 2, 3, 4)],
            "width": state_dict["img_net1.img.0.weight"].shape[1],
            "residual_blocks": residual_block_count,
        }
        is_coco = residual_block_count == COCO_RESIDUAL_BLOCK_COUNT
        config = load_gan_preset("paper", {"generator": overrides}, is_coco=is_coco)
        generator = Generator(config.generator, text_dim)
        load_converted_state_dict(generator, state_dict, GENERATOR_KEY_RENAMES)
    return generator


def _read_vocabulary(path: Path) -> Vocabulary:
    with _translate_format_errors(path, "a captions.pickle"):
        # The file holds [train captions, test captions, ixtoword, wordtoix]. Token id 0 is the padding.
        *_, id_to_word, _ = load_pickle(path)
        return Vocabulary([id_to_word[token_id].lower() for token_id in range(1, len(id_to_word))])


def _load_image_encoder(encoder: Encoder, path: Path, text_encoder_path: Path) -> None:
    state_dict = read_state_dict(path)
    with _translate_format_errors(path, f"the image encoder of {text_encoder_path.name}"):
        projection_state_dict = {key: state_dict.pop(key) for key in IMAGE_PROJECTION_KEYS}
        load_converted_state_dict(encoder.image, projection_state_dict, IMAGE_ENCODER_KEY_RENAMES)
        # Building the backbone reports a missing layer during the import, rather than during training.
        Inception(encoder.config.image_size, state_dict)
    encoder.backbone_state_dict = state_dict


@contextmanager
def _translate_format_errors(path: Path, expected_content: str) -> Iterator[None]:
    """Convert the exceptions that a file with other content causes to `UserError`."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} is not {expected_content}: key {error} is missing or unexpected.") from error
    except (LookupError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not {expected_content}: its structure or shapes do not match.") from error
