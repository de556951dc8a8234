"""The encoder's training phase, which `pretrain-encoder` runs in full and fine-tuning runs for new words only."""

import logging
from dataclasses import replace
from pathlib import Path

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike
from mltgan.common.formatting import format_count
from mltgan.config.gan_schema import GanConfig
from mltgan.config.keys import build_config, flatten, to_flat_config
from mltgan.config.overrides import apply_overrides, merge_overrides
from mltgan.data.vocabulary import Vocabulary
from mltgan.encoder.albef_adapter import AlbefEncoderConfig
from mltgan.encoder.encoder import Encoder
from mltgan.encoder.text_encoder import TextEncoder
from mltgan.encoder.training_task import EncoderTrainingTask
from mltgan.inference.albef_scorer import AlbefScorer
from mltgan.inference.text_to_image import Model
from mltgan.runs.base_model import BaseModelSource, copy_base_model, read_data_defaults
from mltgan.runs.request import TrainingRequest
from mltgan.runs.session import TrainingSession, open_session
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.serialization.gan_files import load_encoder, load_vocabulary, save_gan_file
from mltgan.serialization.safetensors_io import read_metadata
from mltgan.training.run_directory import RunDirectory
from mltgan.training.task import TrainingState

logger = logging.getLogger(__name__)

NEW_WORD_STEPS = 100
MAX_NEW_WORD_TIME_FRACTION = 0.15


def run_pretraining(
    request: TrainingRequest,
    base: BaseModelSource[Model] | None = None,
    albef: BaseModelSource[AlbefScorer] | None = None,
) -> None:
    """Train or resume the run's encoder. Every rank must call this.

    Args:
        base: A model to fine-tune. Only the embeddings of new words are trained, so that its generator's inputs for
            the existing words stay the same.
        albef: A trained ALBEF to build the encoder on.
    """
    run = request.run
    if base and base.weights.encoder.text_checkpoint:
        raise UserError(f"{run} fine-tunes a model whose encoder has no words to learn. Pass a new --run-dir.")
    source = albef or base
    inherited = source.get_inherited_values(is_new_run=request.stored_config is None) if source else None
    with open_session(request, inherited, [source.path] if source else []) as session:
        config = session.config
        assert isinstance(config, GanConfig)
        if albef:
            albef.validate_config(config)
        if base:
            base.validate_config(config)
        elif run.encoder_path.exists() and read_metadata(run.encoder_path)["import_state"]:
            raise UserError("An imported encoder cannot be trained further. To pretrain one, pass a new --run-dir.")

        vocabulary = _build_vocabulary(session, base)
        if base:
            encoder = base.weights.encoder.resize_token_embeddings(vocabulary)
            new_word_count = len(vocabulary) - len(base.weights.encoder.vocabulary)
            if new_word_count:
                logger.info(f"Training only the embeddings of {format_count(new_word_count, 'new word')}.")
            session = _limit_new_word_phase(session, base.weights.encoder.vocabulary)
        else:
            with fork_seeded_rng(config.seed):
                encoder = _build_encoder(run, config, vocabulary, albef)
        train_batches = session.build_caption_batches("train", encoder.vocabulary, config.encoder.image_size)
        validation_batches = session.build_caption_batches("validation", encoder.vocabulary, config.encoder.image_size)
        task = EncoderTrainingTask(
            encoder, config.pretrain, session.device_context, len(train_batches.records), validation_batches
        )
        if base:
            assert isinstance(encoder.text, TextEncoder)
            encoder.text.freeze_existing_embeddings(len(base.weights.encoder.vocabulary))

        def export_model(path: Path, state: TrainingState) -> None:
            save_gan_file(path, encoder, None, session.build_training_metadata(state), session.history)

        session.fit(task, train_batches, export_model, write_inputs=lambda: copy_base_model(run, base))


def build_new_word_request(request: TrainingRequest) -> TrainingRequest:
    """Derive the request for fine-tuning's encoder phase from the request of `train --from`."""
    overrides = merge_overrides({"pretrain.steps": NEW_WORD_STEPS}, request.overrides)
    return replace(request, phase="pretrain", overrides=overrides)


def load_albef_encoder_source(name: PathLike) -> BaseModelSource[AlbefScorer]:
    """Load the ALBEF run or model file that `--albef` names."""
    albef = AlbefScorer(name)
    encoder_values = {
        "image_size": albef.image_size,
        "embedding_size": albef.model.config.text.hidden_size,
        "backbone": "albef",
        "dropout": 0,
    }
    required_values = flatten({"encoder": encoder_values})
    return BaseModelSource(albef.path, albef.checksum, albef, required_values, read_data_defaults(albef.path))


def _limit_new_word_phase(session: TrainingSession, base_vocabulary: Vocabulary) -> TrainingSession:
    """Give the phase a fraction of the command's `train.minutes`: that of the captions with a new word, up to a cap."""
    captions = [caption for record in session.dataset.get_split("train") for caption in record.captions]
    new_caption_count = sum(bool(base_vocabulary.find_unknown_tokens(caption)) for caption in captions)
    values = to_flat_config(session.config)
    if not new_caption_count:  # No step changes a weight, and one writes the phase's files.
        return replace(session, config=apply_overrides(values, {"pretrain.steps": 1}))
    overrides = session.request.overrides
    if not overrides.get("train.minutes") or overrides.get("pretrain.minutes"):
        return session
    time_fraction = min(MAX_NEW_WORD_TIME_FRACTION, new_caption_count / len(captions))
    return replace(session, config=build_config(values | {"pretrain.minutes": time_fraction * values["train.minutes"]}))


def _build_vocabulary(session: TrainingSession, base: BaseModelSource[Model] | None) -> Vocabulary:
    encoder_path = session.request.run.encoder_path
    if encoder_path.exists():
        return load_vocabulary(encoder_path)
    records = session.dataset.get_split("train")
    vocabulary = Vocabulary.from_captions(caption for record in records for caption in record.captions)
    return base.weights.encoder.vocabulary.extend(vocabulary) if base else vocabulary


def _build_encoder(
    run: RunDirectory, config: GanConfig, vocabulary: Vocabulary, albef: BaseModelSource[AlbefScorer] | None
) -> Encoder:
    if config.encoder.backbone != "albef":
        return Encoder(vocabulary, config.encoder, config.variant)
    if run.encoder_path.exists():
        stored_encoder = load_encoder(run.encoder_path)
        if albef and stored_encoder.albef_config:
            albef.validate_checksum(run, stored_encoder.albef_config.sha256, flag="--albef")
        encoder = Encoder(vocabulary, config.encoder, config.variant, stored_encoder.albef_config)
        encoder.backbone_state_dict = stored_encoder.backbone_state_dict  # The checkpoint has all the other weights.
        return encoder
    if albef is None:
        raise UserError("encoder.backbone is albef. Pass --albef with the ALBEF run to build the encoder on.")
    albef_config = AlbefEncoderConfig.from_albef(albef.weights.model, albef.checksum)
    encoder = Encoder(vocabulary, config.encoder, config.variant, albef_config)
    encoder.load_from_albef(albef.weights.model)
    return encoder
