"""`train.check_encoder`: a GAN that trains against an encoder at chance level ignores its prompts."""

import logging
import shlex
from dataclasses import replace

from mltgan.common.errors import UserError
from mltgan.common.files import hash_values
from mltgan.config.stored import format_yaml_value
from mltgan.data.dataset import MIN_TRAIN_IMAGES
from mltgan.encoder.encoder import Encoder
from mltgan.encoder.retrieval_check import CHANCE_ACCURACY, measure_pairwise_accuracy
from mltgan.runs.session import TrainingSession
from mltgan.runtime.seeding import fork_seeded_rng
from mltgan.serialization.safetensors_io import read_metadata

logger = logging.getLogger(__name__)

MAX_IMAGE_COUNT = 128
MIN_ACCURACY = 60  # In percent. With 128 images, this is about 4 standard errors above chance.
MIN_RECOMMENDED_STEPS = 400


def check_encoder(session: TrainingSession, encoder: Encoder, is_fine_tuning: bool) -> None:
    """Raise `UserError` with the command to run if `encoder` is at chance level on a sample of training images.

    With `is_fine_tuning` it only warns: the generator already follows the text, and the captions of one subject may be
    interchangeable.
    """
    records = [
        record
        for record in session.dataset.get_split("train")
        if record.captions and encoder.vocabulary.has_known_token(record.captions[0])
    ]
    records = sorted(records, key=lambda record: hash_values(record.image.digest))[:MAX_IMAGE_COUNT]
    if len(records) < MIN_TRAIN_IMAGES:
        return
    sample_session = replace(session, dataset=replace(session.dataset, records=records))
    batch_source = sample_session.build_caption_batches("train", encoder.vocabulary, encoder.config.image_size)
    with fork_seeded_rng(session.config.seed):
        accuracy = measure_pairwise_accuracy(encoder, batch_source, session.device_context)
    if accuracy is None:
        return
    measurement = (
        f"ranks an image's own caption above another in {accuracy:.0f}% of pairs (chance is {CHANCE_ACCURACY}%)"
    )
    if accuracy >= MIN_ACCURACY:
        logger.info(f"The encoder {measurement}.")
    elif is_fine_tuning:
        logger.warning(
            f"The encoder {measurement}. That is normal if the images show one subject. If their captions differ in "
            f"ways that the base model does not know, {_describe_new_encoder_command(session)}"
        )
    else:
        raise UserError(
            f"The encoder {measurement}, so the GAN would ignore the text. To train regardless, pass "
            f"--set train.check_encoder=false. Otherwise {_describe_remedy(session)}"
        )


def _describe_remedy(session: TrainingSession) -> str:
    """Return an instruction that ends in a `pretrain-encoder` command."""
    run = session.request.run
    if not run.get_checkpoint_store("pretrain").list_paths():
        return _describe_new_encoder_command(session)
    step_count = max(MIN_RECOMMENDED_STEPS, 2 * read_metadata(run.encoder_path)["training"]["step"])
    command = ["mltgan", "pretrain-encoder", "--run-dir", str(run), "--steps", str(step_count)]
    return f"pretrain it for longer:\n  {shlex.join(command)}"


def _describe_new_encoder_command(session: TrainingSession) -> str:
    run, config = session.request.run, session.config
    command = ["mltgan", "pretrain-encoder", "--run-dir", f"{run}-pretrained" if run.exists() else str(run)]
    command += ["--dataset", config.dataset, "--preset", config.preset]
    for key, value in session.request.overrides.items():
        if key.startswith("data."):
            command += ["--set", f"{key}={format_yaml_value(value)}"]
    return (
        f"pretrain an encoder on this dataset, and train that run without --encoder or --from:\n  {shlex.join(command)}"
    )
