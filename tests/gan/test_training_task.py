import pytest
import torch
from step_support import CPU_FLOAT32, OperatorRecorder, build_color_batch, record_step, run_training_steps
from torch import nn

from mltgan.config.components import list_component_names
from mltgan.data.caption_batches import CaptionBatchSource
from mltgan.data.records import ImageRef, Record
from mltgan.diagnostics.single_step import VOCABULARY, build_task_and_batch, load_random_weight_config
from mltgan.encoder.encoder import Encoder
from mltgan.gan.sampler import Sampler
from mltgan.gan.training_task import GanTrainingTask
from mltgan.training.optimizer_step import OptimizerStepper
from mltgan.training.task import TrainingState

# Their red and blue channels depend on the caption. Their green channel does not, so a loss that only matches images to
# captions cannot learn it.
COLORS = [(220, 230, 40), (40, 230, 220)]
# DAMSM is off and the contrastive weight is low, so that the learning test depends on the adversarial loss.
LEARNING_OVERRIDES = {
    "variant": "dm-gan",
    "discriminator.contrastive_weight": 0.15,
    "train.batch_size": 8,
    "train.betas": [0, 0.99],
    "train.learning_rate": 0.002,
    "train.kl_weight": 0.1,
    "train.damsm_weight": 0,
    "train.diffaugment_ramp_epochs": [1000, 1000],
}


def train_on_colors(discriminator_type, step_count, seed):
    """Train on solid `COLORS`, and return the error [3] of the EMA samples' mean color, in 8-bit levels."""
    torch.manual_seed(seed)
    config = load_random_weight_config("tiny", LEARNING_OVERRIDES | {"discriminator.type": discriminator_type})
    batch_size = config.train.batch_size
    resolution = config.generator.resolution
    encoder = Encoder(VOCABULARY, config.encoder, config.variant)
    nn.init.normal_(encoder.text.embedding.weight, std=3)  # Separates the captions without pretraining.
    records = [Record(ImageRef(word, ""), (word,)) for word in VOCABULARY.words[: len(COLORS)]]
    batch_source = CaptionBatchSource(
        records, VOCABULARY, image_size=resolution, max_tokens=1, batch_size=batch_size, seed=0
    )
    task = GanTrainingTask(encoder, config, CPU_FLOAT32, batch_source, batch_source)
    batch = build_color_batch(COLORS, batch_size, resolution)

    run_training_steps(task, batch, step_count)

    sampler = Sampler(encoder, task.get_calibrated_ema_generator(), CPU_FLOAT32)
    images_uint8 = sampler.sample(batch.token_ids, torch.randn(batch_size, sampler.generator.noise_dim))
    color_errors = (images_uint8.float() - batch.images_uint8).mean((1, 2))
    return color_errors.abs().mean(0)


@pytest.mark.parametrize("discriminator_type", list_component_names("discriminator"))
def test_gan_learns_the_color_that_each_caption_names(discriminator_type):
    channel_errors = train_on_colors(discriminator_type, step_count=40, seed=0)
    # A generator that ignores the caption is off by at least 90 in red and blue, and an untrained one by 100 in green.
    # The error is below 40 on 8 seeds, and above 70 with a sign error in an adversarial loss.
    assert channel_errors.max() < 55


@pytest.mark.parametrize("discriminator_type", list_component_names("discriminator"))
def test_step_does_not_synchronize_with_the_device(discriminator_type):
    config = load_random_weight_config("tiny", {"discriminator.type": discriminator_type})
    task, batch = build_task_and_batch("train", config, CPU_FLOAT32)
    stepper = OptimizerStepper(CPU_FLOAT32)
    with OperatorRecorder() as recorder:
        task.train_step(batch, TrainingState(), stepper)
        assert not recorder.list_synchronizing_operators()
        assert not stepper.results[0].is_skipped
    assert recorder.list_synchronizing_operators()  # The recorder detects the read of `is_skipped`.


def test_step_differentiates_no_padded_avg_pool():
    """On CUDA, the backward pass of a padded `avg_pool2d` is wrong for channels-last features."""
    overrides = {"encoder.backbone": "inception_v3", "encoder.image_size": 75, "train.batch_size": 2}
    task, batch = build_task_and_batch("train", load_random_weight_config("tiny", overrides), CPU_FLOAT32)
    with OperatorRecorder() as recorder:
        record_step(task, batch)

    kernel_sizes = set()
    for operator, args in recorder.calls:
        if operator is torch.ops.aten.avg_pool2d_backward.default:
            _, _, kernel_size, _, padding, *_ = args
            assert not any(padding)
            kernel_sizes.add(kernel_size[0])
    assert kernel_sizes == {2, 3}  # The generator's upsampling kernels, and Inception's pooling branches.


def test_real_image_conditioning_reaches_its_fraction_over_several_steps(monkeypatch):
    config = load_random_weight_config("tiny", {"train.image_conditioning_fraction": 0.375})
    task, batch = build_task_and_batch("train", config, CPU_FLOAT32)
    image_counts = []
    compute_condition = task.compute_condition

    def record_image_count(sentence, real_images):
        image_counts.append(len(real_images))
        return compute_condition(sentence, real_images)

    monkeypatch.setattr(task, "compute_condition", record_image_count)
    run_training_steps(task, batch, step_count=4)
    assert image_counts == [1, 2, 1, 2]  # Of 4 examples per step.
