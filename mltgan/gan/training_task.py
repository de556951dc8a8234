"""GAN training against a frozen encoder: the step, the generator's losses and the EMA update.

Each step generates one batch of fake images, and then:

1. updates the discriminator (`compute_discriminator_losses`),
2. updates the generator against the updated discriminator (`compute_generator_losses`),
3. updates the exponential moving average (EMA) of the generator (`update_ema_generator`), which is what a run exports.

The adversarial losses are methods of the discriminator. docs/components.md says how to add one, or another loss.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mltgan.common.errors import UserError
from mltgan.config.gan_schema import GanConfig, TrainConfig
from mltgan.data.caption_batches import CaptionBatch, CaptionBatchSource
from mltgan.encoder.damsm_loss import compute_sentence_losses, compute_word_losses
from mltgan.encoder.encoder import Encoder
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.encoder.training_task import SLOW_RUN_HINT
from mltgan.gan.base_generator import BaseGenerator, GeneratorOutput, LossInputs, validate_generator_output
from mltgan.gan.diff_augment import compute_augment_probability
from mltgan.gan.discriminator import downsample_images
from mltgan.gan.factory import build_discriminator, build_extra_losses, build_generator
from mltgan.gan.frechet_loss import FAKE_EMBEDDING_WINDOW, FAKE_PATCH_WINDOW, FrechetLosses
from mltgan.gan.lr_schedule import compute_lr_factors
from mltgan.gan.r1_penalty import compute_r1_penalty
from mltgan.gan.recalibration import build_recalibrated_generator
from mltgan.gan.reconstruction import (
    FIT_IMAGE_COUNT,
    LatentEncoder,
    compute_reconstruction_loss,
    compute_reconstruction_strength,
    pool_encoder_inputs,
)
from mltgan.gan.validation import VALIDATION_DISTANCE_KEY, GanValidator
from mltgan.layers.spectral_norm import enable_double_backward, run_power_iteration
from mltgan.runtime import distributed
from mltgan.runtime.device import DeviceContext
from mltgan.training.cuda_graph import StepFunction, build_step_runner
from mltgan.training.ema import compute_ema_decay, update_ema
from mltgan.training.optimizer_step import Losses, OptimizerStepper
from mltgan.training.optimizers import build_adam, set_learning_rate
from mltgan.training.orthogonalization import orthogonalize_gradients
from mltgan.training.task import TrainingState, TrainingTask

INITIAL_POWER_ITERATIONS = 5  # Spectral norm's singular vectors start at random.


class StepOptions(NamedTuple):
    """The values that change which kernels a step launches. Each combination has its own CUDA graph."""

    image_conditioned_count: int  # The examples at the start of the batch that get real-image conditioning
    use_diff_augment: bool
    use_reconstruction: bool


class MicroBatch(NamedTuple):
    """One of the `train.micro_batches` parts of this rank's batch, with the generator's inputs."""

    real_images: Tensor
    text: TextEmbeddings
    class_ids: Tensor
    condition: Tensor
    noise: Tensor
    real_features: list[Tensor] | None  # Extracted in advance while `noise` encodes them.


class GanTrainingTask(TrainingTask[CaptionBatch]):
    """Trains a new generator and discriminator. `encoder` is moved to the device and frozen."""

    best_metric_name = VALIDATION_DISTANCE_KEY
    oom_hint = "Or pass --set train.gradient_checkpointing=true, or raise train.micro_batches."
    slow_run_hint = SLOW_RUN_HINT

    def __init__(
        self,
        encoder: Encoder,
        config: GanConfig,
        device_context: DeviceContext,
        train_batches: CaptionBatchSource,
        validation_batches: CaptionBatchSource,
    ) -> None:
        _validate_micro_batch_size(config.train)
        self.config = config
        self.device_context = device_context
        self.train_batches = train_batches
        self.preview_every = config.train.preview_every
        self.encoder = device_context.move_module(encoder).eval().requires_grad_(False)
        encoder.text.enable_feature_cache()
        self.backbone = device_context.move_frozen_module(encoder.load_backbone())

        generator = build_generator(config.generator, config.encoder.width)
        generator.initialize_weights()
        self.generator = device_context.move_module(generator)
        self.ema_generator = copy.deepcopy(self.generator).requires_grad_(False)
        self.generator.set_gradient_checkpointing(config.train.gradient_checkpointing)

        self.discriminator = device_context.move_module(build_discriminator(config, device_context))
        for _ in range(INITIAL_POWER_ITERATIONS):
            run_power_iteration(self.discriminator)
        if config.train.r1_weight > 0:
            enable_double_backward(self.discriminator)
        self.discriminator_parameters = [
            parameter for parameter in self.discriminator.parameters() if parameter.requires_grad
        ]

        self.extra_losses = device_context.move_module(build_extra_losses(config))
        generator_parameters = [*self.generator.parameters(), *self.extra_losses.parameters()]
        self.generator_optimizer = build_adam(generator_parameters, config.train)
        if config.train.orthogonalize_gradients:
            self.generator_optimizer.register_step_pre_hook(orthogonalize_gradients)
        self.discriminator_optimizer = build_adam(self.discriminator_parameters, config.train)
        self.checkpoint_objects = {
            "generator": self.generator,
            "ema_generator": self.ema_generator,
            "discriminator": self.discriminator,
            "generator_optimizer": self.generator_optimizer,
            "discriminator_optimizer": self.discriminator_optimizer,
        }
        map_channels = self.discriminator.feature_map_channels
        self.frechet_losses = FrechetLosses(self.discriminator.embedding_dims, FAKE_EMBEDDING_WINDOW)
        self.patch_losses = FrechetLosses(map_channels if config.train.patch_frechet_weight else (), FAKE_PATCH_WINDOW)
        self.latent_encoder = None
        if config.train.reconstruction_weight > 0 and map_channels:
            self.latent_encoder = LatentEncoder(map_channels[-1], config.encoder.width, config.generator.latent_dim)
        for name in ("extra_losses", "frechet_losses", "patch_losses", "latent_encoder"):
            if module := getattr(self, name):
                self.checkpoint_objects[name] = device_context.move_module(module)
        self.validator = GanValidator(self.encoder, self.backbone, device_context, train_batches, validation_batches)
        self.validation_batch_count = validation_batches.count_eval_batches()
        # Tensors on the device, so that a CUDA graph reads the current values.
        self.augment_probability = torch.zeros((), device=device_context.device)
        self.reconstruction_strength = torch.zeros((), device=device_context.device)
        self.compute_damsm_loss: Callable[[Tensor, TextEmbeddings, Tensor], Tensor] = self._compute_damsm_loss
        self.run_update_networks = self._build_update_runner()
        self._calibrated_generator: BaseGenerator | None = None

    def initialize_from_data(self) -> None:
        """Fit the latent encoder, if the run has one."""
        if self.latent_encoder is None:
            return
        image_count = min(FIT_IMAGE_COUNT, len(self.train_batches.records))
        encoder_inputs = []
        for sample_offset in range(0, image_count, self.config.train.batch_size):
            batch = self.device_context.move_batch(self.train_batches[sample_offset])
            real_features = self.extract_real_features(batch.images, augment_probability=None)
            feature_maps = self.discriminator.get_feature_maps(real_features)
            encoder_inputs.append(pool_encoder_inputs(feature_maps, self.encoder.text(batch.token_ids).sentence))
        self.latent_encoder.fit_projection(torch.cat(encoder_inputs))

    def train_step(self, batch: CaptionBatch, state: TrainingState, stepper: OptimizerStepper) -> None:
        """Update the discriminator and the generator, and then the EMA. Collective: every rank must call it."""
        self._calibrated_generator = None  # It is stale after this step, and would add to the peak memory.
        step_options = self._apply_schedules(state, local_batch_size=len(batch.token_ids))
        self.frechet_losses.update_bases_if_due(state.step)
        self.patch_losses.update_bases_if_due(state.step)
        # This calls `update_networks`, directly or as a CUDA graph.
        self.run_update_networks(self.device_context.move_batch(batch), stepper, step_options)
        self.update_ema_generator(state)

    def update_networks(self, batch: CaptionBatch, stepper: OptimizerStepper, step_options: StepOptions) -> None:
        """Generate one batch, update the discriminator, and update the generator. `batch` is on the device."""
        augment_probability = self.augment_probability if step_options.use_diff_augment else None
        micro_batches = self._prepare_micro_batches(batch, step_options)
        # With gradient accumulation, each update generates its images anew, so that no activations are kept.
        shared_fakes = self.generate_fakes(micro_batches[0], augment_probability) if len(micro_batches) == 1 else None

        def run_discriminator_pass(inputs: MicroBatch) -> Losses:
            with torch.no_grad():
                _, fake_features = shared_fakes or self.generate_fakes(inputs, augment_probability)
            return self.compute_discriminator_losses(inputs, fake_features, augment_probability)

        def run_generator_pass(inputs: MicroBatch) -> Losses:
            output, fake_features = shared_fakes or self.generate_fakes(inputs, augment_probability)
            losses = self.compute_generator_losses(output, fake_features, inputs.text, inputs.class_ids)
            losses |= self.compute_reconstruction_losses(output, fake_features, inputs)
            loss_inputs = LossInputs(output, inputs.real_images, inputs.text, inputs.class_ids)
            return losses | self.compute_extra_losses(loss_inputs)

        self._set_discriminator_requires_grad(True)
        stepper.step_accumulated(run_discriminator_pass, micro_batches, self.discriminator_optimizer)
        run_power_iteration(self.discriminator)
        # The generator's update needs no gradients for the discriminator's parameters.
        self._set_discriminator_requires_grad(False)
        stepper.step_accumulated(run_generator_pass, micro_batches, self.generator_optimizer)

    def generate_fakes(
        self, inputs: MicroBatch, augment_probability: Tensor | None
    ) -> tuple[GeneratorOutput, list[Tensor]]:
        """Return the generator's output, and the discriminator's features of its images."""
        with self.device_context.autocast():
            output = self.generator(inputs.condition, inputs.text, inputs.noise)
            validate_generator_output(output, self.config.generator)
            return output, self.discriminator.extract_features(output.images, augment_probability)

    def extract_real_features(self, real_images: Tensor, augment_probability: Tensor | None) -> list[Tensor]:
        """Return the discriminator's features of `real_images`."""
        with self.device_context.autocast():
            return self.discriminator.extract_features(self._build_pyramid(real_images), augment_probability)

    def compute_discriminator_losses(
        self, inputs: MicroBatch, fake_features: list[Tensor], augment_probability: Tensor | None
    ) -> Losses:
        """Return the discriminator's loss and any R1 penalty, by log key. Collective: every rank must call it."""
        discriminator, text = self.discriminator, inputs.text
        detached_features = [features.detach() for features in fake_features]
        real_features = inputs.real_features or self.extract_real_features(inputs.real_images, augment_probability)
        with self.device_context.autocast():
            loss = discriminator.compute_discriminator_loss(real_features, detached_features, text, inputs.class_ids)
            losses = {"discriminator": loss}
            if self.config.train.r1_weight > 0:
                real_pyramid = self._build_pyramid(inputs.real_images)
                penalty = compute_r1_penalty(discriminator, real_pyramid, text, augment_probability)
                losses["r1"] = self.config.train.r1_weight * penalty
        self.frechet_losses.add_real_features(discriminator.get_embeddings(real_features))
        if self.patch_losses:
            self.patch_losses.add_real_features(discriminator.get_feature_maps(real_features))
        return losses

    def compute_generator_losses(
        self, output: GeneratorOutput, fake_features: list[Tensor], text: TextEmbeddings, class_ids: Tensor
    ) -> Losses:
        """Return the weighted terms of the generator loss, by log key. The optimizer minimizes their sum:

            L = L_adversarial + kl_weight * L_CA + damsm_weight * L_DAMSM + frechet_weight * L_Frechet
                + patch_frechet_weight * L_patches

        Collective: the DAMSM and Frechet losses use the global batch, so every rank must call it.
        """
        train_config = self.config.train
        losses = {}
        with self.device_context.autocast():
            losses["generator"] = self.discriminator.compute_generator_loss(fake_features, text, class_ids)
        if output.condition_distribution is not None:
            losses["kl"] = train_config.kl_weight * output.condition_distribution.compute_kl_divergence()
        if train_config.damsm_weight > 0:
            losses["damsm"] = train_config.damsm_weight * self.compute_damsm_loss(output.images[-1], text, class_ids)
        if self.frechet_losses:
            embeddings = self.discriminator.get_embeddings(fake_features)
            losses["frechet"] = train_config.frechet_weight * self.frechet_losses(embeddings)
        if self.patch_losses:
            feature_maps = self.discriminator.get_feature_maps(fake_features)
            losses["patch_frechet"] = train_config.patch_frechet_weight * self.patch_losses(feature_maps)
        return losses | self.discriminator.compute_auxiliary_losses(output.images)

    def compute_reconstruction_losses(
        self, output: GeneratorOutput, fake_features: list[Tensor], inputs: MicroBatch
    ) -> Losses:
        """Return the weighted perceptual loss by log key, or nothing if the latents encode no real images."""
        if inputs.real_features is None:
            return {}
        fake_maps, real_maps = map(self.discriminator.get_feature_maps, (fake_features, inputs.real_features))
        loss = compute_reconstruction_loss(output.images[-1], inputs.real_images, fake_maps, real_maps)
        return {"reconstruction": self.config.train.reconstruction_weight * self.reconstruction_strength * loss}

    def compute_extra_losses(self, inputs: LossInputs) -> Losses:
        """Return the terms that `train.extra_losses` adds to the generator loss, each under the log key `NAME_loss`."""
        losses = {}
        for name, extra_loss in zip(self.config.train.extra_losses, self.extra_losses, strict=True):
            with self.device_context.autocast():
                loss = extra_loss(inputs)
            if not isinstance(loss, Tensor) or loss.ndim != 0 or not loss.requires_grad:
                raise UserError(f"The loss {name} must return a scalar tensor that has a gradient.")
            losses[f"{name}_loss"] = loss.float()
        return losses

    def update_ema_generator(self, state: TrainingState) -> None:
        """Move the EMA generator's parameters toward the generator's. The decay ramps up to `train.ema_decay`."""
        decay = compute_ema_decay(state.step + 1, self.config.train.ema_decay, self.config.train.ema_rampup)
        update_ema(self.ema_generator, self.generator, decay)

    def compute_condition(self, sentence: Tensor, real_images: Tensor) -> Tensor:
        """Return the generator's condition for `sentence` [batch, text_dim], with the same shape.

        The first `len(real_images)` rows use real-image conditioning: each is fused with the embedding of its own
        image. The other rows depend on the text only, as in sampling.
        """
        condition = self.encoder.compute_condition(sentence)
        image_count = len(real_images)
        if image_count > 0:
            image_embedding = self.encoder.image(self.backbone(real_images)).pooled
            condition[:image_count] = self.encoder.compute_condition(sentence[:image_count], image_embedding)
        return condition

    def get_calibrated_ema_generator(self) -> BaseGenerator:
        """Return a copy of the EMA generator in eval mode, after BatchNorm recalibration. It is cached per step."""
        if self._calibrated_generator is None:
            self._calibrated_generator = build_recalibrated_generator(
                self.ema_generator, self.generator, self.encoder, self.train_batches, self.config, self.device_context
            )
        return self._calibrated_generator

    def validate(self, state: TrainingState) -> dict[str, float]:
        return self.validator.compute_metrics(self.get_calibrated_ema_generator(), state.step)

    def render_preview(self, state: TrainingState) -> Image.Image:
        return self.validator.render_preview(self.get_calibrated_ema_generator())

    def compile(self) -> None:
        self.generator.compile(dynamic=False)
        # On a CPU, compiling the discriminator and the losses gains nothing.
        if self.device_context.device.type == "cuda":
            self.compile_losses(partial(torch.compile, dynamic=False))
        # A CUDA graph that is already captured would keep replaying the uncompiled kernels.
        self.run_update_networks = self._build_update_runner()

    def compile_losses(self, compile_function: Callable[[Callable], Callable]) -> None:
        """Wrap the discriminator's methods, with its augmentation and frozen backbones, and the DAMSM loss."""
        for name in ("extract_features", "compute_discriminator_loss", "compute_generator_loss"):
            setattr(self.discriminator, name, compile_function(getattr(self.discriminator, name)))
        self.compute_damsm_loss = compile_function(self._compute_damsm_loss)

    def _prepare_micro_batches(self, batch: CaptionBatch, step_options: StepOptions) -> list[MicroBatch]:
        """Interleave the rows, which spreads the first rows' real-image conditioning over all micro-batches."""
        stride = self.config.train.micro_batches
        micro_batches = []
        for start in range(stride):
            rows = CaptionBatch(*(tensor[start::stride] for tensor in batch))
            real_images = rows.images
            text = self.encoder.text(rows.token_ids)
            image_count = len(range(start, step_options.image_conditioned_count, stride))
            condition = self.compute_condition(text.sentence, real_images[:image_count])
            noise = torch.randn(len(real_images), self.generator.noise_dim, device=real_images.device)
            real_features = None
            if self.latent_encoder and step_options.use_reconstruction:
                real_features = self.extract_real_features(real_images, augment_probability=None)
                encoder_inputs = pool_encoder_inputs(self.discriminator.get_feature_maps(real_features), text.sentence)
                noise = self.latent_encoder(encoder_inputs, noise, self.reconstruction_strength)
            micro_batches.append(MicroBatch(real_images, text, rows.class_ids, condition, noise, real_features))
        return micro_batches

    def _build_pyramid(self, real_images: Tensor) -> list[Tensor]:
        return [downsample_images(real_images, size) for size in self.config.generator.stage_resolutions]

    def _compute_damsm_loss(self, images: Tensor, text: TextEmbeddings, class_ids: Tensor) -> Tensor:
        image_embeddings = self.encoder.image(self.backbone(images))
        word_losses = compute_word_losses(image_embeddings.regions, text.words, text.padding_mask, class_ids)
        sentence_losses = compute_sentence_losses(image_embeddings.pooled, text.sentence, class_ids)
        return (word_losses + sentence_losses).sum()

    def _apply_schedules(self, state: TrainingState, local_batch_size: int) -> StepOptions:
        """Set the learning rates, the DiffAugment probability and the reconstruction strength of the next step."""
        train_config = self.config.train
        lr_factors = compute_lr_factors(train_config, state, len(self.train_batches.records))
        set_learning_rate(self.generator_optimizer, train_config, lr_factors.generator)
        set_learning_rate(self.discriminator_optimizer, train_config, lr_factors.discriminator)

        epoch = state.samples_seen / len(self.train_batches.records)
        augment_probability = compute_augment_probability(epoch, *train_config.diffaugment_ramp_epochs)
        self.augment_probability.fill_(augment_probability)
        strength = compute_reconstruction_strength(train_config, state, len(self.train_batches.records))
        self.reconstruction_strength.fill_(strength)
        use_reconstruction = self.latent_encoder is not None and strength > 0

        # Rounding the running total, rather than each batch's count, keeps the fraction exact over many steps.
        fraction = train_config.image_conditioning_fraction if self.encoder.fusion is not None else 0
        local_samples_seen = state.samples_seen // distributed.get_world_size()
        total_before_step = math.floor(fraction * local_samples_seen)
        total_after_step = math.floor(fraction * (local_samples_seen + local_batch_size))
        # On a GPU, skipping the augmentation saves less time than compiling and capturing a second step costs.
        use_diff_augment = augment_probability > 0 or self.device_context.device.type == "cuda"
        return StepOptions(total_after_step - total_before_step, use_diff_augment, use_reconstruction)

    def _build_update_runner(self) -> StepFunction[CaptionBatch, StepOptions]:
        return build_step_runner(
            self.update_networks, self.checkpoint_objects, self.device_context, self.config.train.cuda_graphs
        )

    def _set_discriminator_requires_grad(self, requires_grad: bool) -> None:
        for parameter in self.discriminator_parameters:
            parameter.requires_grad_(requires_grad)


def _validate_micro_batch_size(config: TrainConfig) -> None:
    """BatchNorm and the contrastive losses need two examples."""
    part_count = config.micro_batches * distributed.get_world_size()
    if config.batch_size % part_count or config.batch_size < 2 * part_count:
        raise UserError(
            f"batch_size={config.batch_size} does not divide into {part_count} equal parts of at least 2, as "
            f"train.micro_batches={config.micro_batches} needs. Pass --batch-size {2 * part_count}, or a larger "
            f"multiple of {part_count}."
        )
