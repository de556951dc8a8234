"""Training without captions.

An unconditional model has an empty vocabulary and an untrained encoder. Every image gets the empty caption, so the
generator's condition is a constant, and the encoder's backbone serves only the validation distance.
"""

import logging

from mltgan.common.errors import UserError
from mltgan.config.gan_schema import GanConfig
from mltgan.data.vocabulary import Vocabulary
from mltgan.encoder.encoder import Encoder
from mltgan.inference.text_to_image import Model
from mltgan.runs.base_model import BaseModelSource
from mltgan.runs.request import TrainingRequest
from mltgan.runs.resolve_config import resolve_config
from mltgan.runs.session import TrainingSession
from mltgan.runs.training_data import read_training_dataset
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.serialization.gan_files import load_vocabulary

logger = logging.getLogger(__name__)

# Without captions, the text losses are 0 at any weight. A weight of 0 also skips the costly ones.
UNCONDITIONAL_VALUES = {
    "discriminator.contrastive_weight": 0,
    "train.damsm_weight": 0,
    "train.image_conditioning_fraction": 0,
}


def is_unconditional_run(request: TrainingRequest, base: BaseModelSource[Model] | None) -> bool:
    """Return whether the run's encoder, or else its base model or dataset, has no text. Every rank must call this."""
    if request.run.encoder_path.exists():
        return load_vocabulary(request.run.encoder_path).is_empty
    if base and base.weights.is_unconditional:
        return True
    overrides = request.overrides | {"dataset": request.dataset_name}
    config = resolve_config(request.stored_config, request.preset, {}, overrides, is_coco=False)
    return read_training_dataset(config, "train").is_uncaptioned


def build_unconditional_encoder(config: GanConfig, base: BaseModelSource[Model] | None) -> Encoder:
    """Return a frozen encoder with an empty vocabulary: that of `base`, or one that depends only on `config`."""
    if base:
        return base.weights.encoder.resize_token_embeddings(Vocabulary([]))
    if config.encoder.backbone == "albef":
        raise UserError("encoder.backbone is albef, which needs captions. Set it to resnet18 or inception_v3.")
    with fork_seeded_rng(config.seed):
        return Encoder(Vocabulary([]), config.encoder, config.variant).eval().requires_grad_(False)


def validate_conditioning(session: TrainingSession, encoder: Encoder) -> None:
    """Raise `UserError` if the dataset or the config does not suit `encoder`, and log if the model takes no prompt."""
    dataset, config = session.dataset, session.config
    assert isinstance(config, GanConfig)
    if not encoder.vocabulary.is_empty:
        if dataset.is_uncaptioned:
            raise UserError(
                f"{dataset.path} has no captions for the text encoder. To train an unconditional model, pass a new "
                "--run-dir without --encoder."
            )
    elif config.train.image_conditioning_fraction:
        raise UserError(
            "An unconditional model has no trained encoder, so train.image_conditioning_fraction must be 0."
        )
    elif dataset.is_uncaptioned:
        logger.info(f"{dataset.path} has no captions, so the model is unconditional and takes no prompt.")
    else:
        logger.warning(
            f"The model is unconditional, so the captions in {dataset.path} are ignored. To use them, start a new run "
            "with `mltgan pretrain-encoder`."
        )
