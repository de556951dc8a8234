"""`GenerationPipeline`, which turns one batch of prompts and sampling options into images and their metadata."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mltgan.common.errors import UserError, validate_range
from mltgan.config.keys import flatten
from mltgan.config.plugins import get_plugin_checksums
from mltgan.config.schema import MAX_BATCH_SIZE
from mltgan.data.image_tensors import to_float_images
from mltgan.data.images import center_crop, read_image
from mltgan.encoder.encoder import Encoder
from mltgan.gan.base_generator import BaseGenerator
from mltgan.gan.sampler import Sampler
from mltgan.inference.batches import GeneratedBatch, iter_cpu_batches
from mltgan.inference.interpolation import generate_blended_images
from mltgan.inference.noise import sample_noise
from mltgan.inference.prompt_tokenizer import PromptTokenizer
from mltgan.inference.reranking import EncoderScorer, Scorer, select_best_noise
from mltgan.inference.sampling_options import (
    DEFAULT_OPTIONS,
    CaptionBlend,
    ReferenceImage,
    SamplingOptions,
    ScorerSource,
)
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.memory import disable_malloc_trim, translate_oom_error

LOAD_OOM_HINT = "Free some memory, or pass --device cpu."

# Public: the keys of an image's `info` and of its PNG text.
IMAGE_INDEX_KEY = "number"
SIMILARITY_KEY = "match"
CHECKSUM_KEY = "model_sha256"


@dataclass(repr=False, eq=False)
class GenerationPipeline:
    """A model file's networks, and the per-batch methods that `Model`, `sample`, `score` and the playground share.

    Attributes:
        encoder: The frozen text-image encoder.
        generator: The EMA generator.
        device_context: The device and the precision of inference.
        checksum: The SHA-256 of the model file.
        training: The training metadata: `step`, `seed`, `zoom`, `image_conditioning_fraction`, and the `backbones`
            that training used.
        path: The model file.
        plugin_checksums: The source checksums of its plugin components, as they were loaded.
    """

    encoder: Encoder
    generator: BaseGenerator
    device_context: DeviceContext
    checksum: str
    training: dict[str, Any]
    path: Path

    def __post_init__(self) -> None:
        vocabulary = self.encoder.vocabulary
        self.tokenizer = PromptTokenizer(vocabulary, vocabulary.get_sequence_length(self.generator.config.max_tokens))
        sections = {"encoder": self.encoder.config.model_dump(), "generator": self.generator.config.model_dump()}
        self.plugin_checksums = get_plugin_checksums(flatten(sections))

    @property
    def size(self) -> int:
        """The output resolution: the side of a generated image in pixels."""
        return self.generator.config.resolution

    @property
    def noise_dim(self) -> int:
        """The size of one image's row of `latents`: `generator.condition_dim` values, then the latent z."""
        return self.generator.noise_dim

    @property
    def zoom(self) -> float:
        """The `data.zoom` at which the training images were cropped."""
        return self.training["zoom"]

    @property
    def is_unconditional(self) -> bool:
        """Whether the model was trained without captions, and so takes no prompt."""
        return self.encoder.vocabulary.is_empty

    @property
    def supports_reference(self) -> bool:
        """Whether the model was trained with real-image conditioning, which a reference image needs."""
        return self.encoder.fusion is not None and self.training["image_conditioning_fraction"] != 0

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler. The first access moves the networks to the device."""
        disable_malloc_trim()
        with translate_oom_error(LOAD_OOM_HINT):
            return Sampler(self.device_context.move_module(self.encoder), self.generator, self.device_context)

    def generate_batch(
        self,
        prompts: Sequence[str],
        image_indices: Sequence[int],
        seed: int,
        options: SamplingOptions = DEFAULT_OPTIONS,
    ) -> list[Image.Image]:
        """Generate the images that `Model.generate` returns at `image_indices`, one per prompt and without warnings."""
        (batch,) = iter_cpu_batches([self.generate_on_device(prompts, image_indices, seed, options)])
        return [array.to_pil_image() for array in batch.to_arrays()]

    def generate_on_device(
        self,
        prompts: Sequence[str],
        image_indices: Sequence[int],
        seed: int,
        options: SamplingOptions,
        latents: Tensor | None = None,
    ) -> GeneratedBatch:
        """Return the images of `generate_batch` on the device. With default `options`, this does not wait for a GPU.

        `latents` [image, noise_dim] replaces the noise of `seed`.
        """
        with translate_oom_error("Lower --batch-size, or pass --device cpu."):
            image_embedding = self._encode_reference(options)
            noise, metadata_by_image = self._select_noise(prompts, image_indices, seed, options, image_embedding)
            if latents is not None:
                noise = options.truncation * latents
                for png_metadata in metadata_by_image:
                    del png_metadata["seed"]  # It would not reproduce the image.
            token_ids = self.tokenizer.encode_batch(prompts)
            if options.blend is None:
                images_uint8 = self.sampler.sample(token_ids, noise, image_embedding)
            else:
                end_token_ids = self.tokenizer.encode_batch([options.blend.caption])
                images_uint8 = generate_blended_images(
                    self.sampler, token_ids, end_token_ids, options.blend.weight, noise, image_embedding
                )
        return GeneratedBatch(images_uint8, image_indices, metadata_by_image)

    def build_options(
        self,
        truncation: float = 1,
        reference: ReferenceImage = None,
        best_of: int = 1,
        judge: ScorerSource = None,
        blend: CaptionBlend | None = None,
    ) -> SamplingOptions:
        """Validate the sampling options for this model, and decode `reference` as its training images were."""
        reference_image = None if reference is None else read_image(reference, self.training["convert_to_srgb"])
        options = SamplingOptions.from_arguments(truncation, reference_image, best_of, judge, blend)
        self.validate_options(options)
        return options

    def build_png_metadata(
        self, prompts: Sequence[str], image_indices: Sequence[int], seed: int, options: SamplingOptions
    ) -> list[dict[str, object]]:
        """Return, for each image of `generate_batch`, the PNG metadata that identifies its inputs and this model."""
        shared_metadata = {"seed": seed, CHECKSUM_KEY: self.checksum} | options.to_metadata()
        return [
            ({"caption": prompt} if prompt else {}) | {IMAGE_INDEX_KEY: image_index} | shared_metadata
            for prompt, image_index in zip(prompts, image_indices, strict=True)
        ]

    def resolve_batch_size(self, requested_batch_size: int | None) -> int:
        """Round up to a multiple of the micro-batch size, because a partial micro-batch costs as much as a full one."""
        micro_batch_size = self.sampler.micro_batch_size
        if requested_batch_size is None:
            return micro_batch_size
        validate_range("batch_size", requested_batch_size, 1, MAX_BATCH_SIZE)
        return math.ceil(requested_batch_size / micro_batch_size) * micro_batch_size

    def validate_options(self, options: SamplingOptions) -> None:
        """Raise `UserError` if `options` has a reference image or best-of-N, and the model does not support it."""
        if self.is_unconditional and (options.reference is not None or options.best_of > 1):
            raise UserError("This model is unconditional, and --reference and --best-of need a prompt. Remove them.")
        if options.reference is None or self.supports_reference:
            return
        if self.encoder.fusion is None:
            raise UserError(f"A {self.encoder.variant} model takes no reference image. Use mdm-gan or mlt-gan.")
        raise UserError(
            "This model takes no reference image, because it was trained with train.image_conditioning_fraction=0. "
            "Resume its run, or fine-tune it with `train --from`, with --set train.image_conditioning_fraction=0.25."
        )

    @cached_property
    def _encoder_scorer(self) -> EncoderScorer:
        """Built on first use, because it loads the image backbone, which only best-of-N and reference images need."""
        backbone = self.device_context.move_frozen_module(self.encoder.load_backbone())
        return EncoderScorer(self.sampler, self.tokenizer, backbone)

    def _encode_reference(self, options: SamplingOptions) -> Tensor | None:
        """Return the reference image's embedding [1, dim], or None without a reference image."""
        self.validate_options(options)
        if options.reference is None:
            return None
        image_uint8 = torch.from_numpy(np.array(center_crop(options.reference, self.size, self.zoom)))
        return self._encoder_scorer.encode_images(to_float_images(image_uint8[None].to(self.device_context.device)))

    def _select_noise(
        self,
        prompts: Sequence[str],
        image_indices: Sequence[int],
        seed: int,
        options: SamplingOptions,
        image_embedding: Tensor | None,
    ) -> tuple[Tensor, list[dict[str, object]]]:
        """Return the noise [image, noise_dim], and for each image the PNG metadata that reproduces it."""
        candidate_noise = sample_noise(
            image_indices, seed, self.generator.noise_dim, options.truncation, options.best_of
        )
        metadata_by_image = self.build_png_metadata(prompts, image_indices, seed, options)
        if options.best_of == 1:
            return candidate_noise[0], metadata_by_image

        token_ids = self.tokenizer.encode_batch(prompts)
        generate_uint8 = partial(self.sampler.sample, token_ids, image_embedding=image_embedding)
        noise, similarities = select_best_noise(candidate_noise, prompts, generate_uint8, self._get_scorer(options))
        for png_metadata, similarity in zip(metadata_by_image, similarities, strict=True):
            png_metadata[SIMILARITY_KEY] = round(similarity, 4)
        return noise, metadata_by_image

    def _get_scorer(self, options: SamplingOptions) -> Scorer:
        if options.scorer is None:
            return self._encoder_scorer
        return options.scorer.to(self.device_context.device)
