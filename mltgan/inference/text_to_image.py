"""The public API of a trained text-to-image model: `load` and `Model`."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from mltgan.common.errors import UserError, validate_range
from mltgan.common.files import PathLike, hash_file
from mltgan.config.schema import Precision
from mltgan.inference.batches import MAX_IMAGE_COUNT, GeneratedBatch, expand_prompts, iter_cpu_batches
from mltgan.inference.explanation import build_explanation
from mltgan.inference.hub_upload import parse_repository_id, upload_model
from mltgan.inference.interpolation import generate_interpolation
from mltgan.inference.model_card import build_model_card
from mltgan.inference.noise import convert_latents, sample_noise
from mltgan.inference.pipeline import CHECKSUM_KEY, LOAD_OOM_HINT, GenerationPipeline
from mltgan.inference.prompt_tokenizer import ENCODED
from mltgan.inference.sampling_options import (
    ReferenceImage,
    ScorerSource,
)
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.memory import translate_oom_error
from mltgan.serialization.gan_files import load_encoder, load_generator
from mltgan.serialization.model_paths import BUNDLED_MODEL_NAME, resolve_model_path
from mltgan.serialization.safetensors_io import read_metadata, translate_load_errors
from mltgan.visualization.image_encoding import attach_png_metadata
from mltgan.visualization.outputs import Animation, Explanation, ImageList

MAX_INTERPOLATION_STEPS = 1024


class Model(GenerationPipeline):
    """A trained text-to-image model, as returned by `mltgan.load`. `GenerationPipeline` lists its attributes."""

    def __repr__(self) -> str:
        kind = "unconditional" if self.is_unconditional else self.encoder.variant
        return f"<{kind} model, {self.size} pixels, on {self.device_context}>"

    def generate(
        self,
        prompts: str | Sequence[str] = "",
        seed: int = 0,
        batch_size: int | None = None,
        *,
        count: int | None = None,
        images_per_prompt: int = 1,
        latents: Tensor | np.ndarray | None = None,
        output_type: Literal["pil", "tensor"] = "pil",
        truncation: float = 1,
        reference: ReferenceImage = None,
        best_of: int = 1,
        judge: ScorerSource = None,
    ) -> Any:
        """Generate one RGB image of `size` x `size` pixels per prompt.

        Image i depends only on the model, the seed, the sampling options, its prompt and i.

        Args:
            prompts: One prompt or several. Unknown words are skipped and long prompts truncated, with a warning.
                An unconditional model takes none.
            seed: From 0 to 2**63 - 1.
            batch_size: Images per batch, rounded up to a multiple of the micro-batch size. It changes no pixel.
            count: The total number of images, which cycle through `prompts`. The default is one per prompt.
            images_per_prompt: Consecutive images of each prompt.
            latents: Standard normal [images, noise_dim] to use instead of the noise of `seed`. A single prompt
                applies to every row.
            output_type: `pil` for an `ImageList`, or `tensor` for the same pixels as float32 [images, 3, size, size]
                in [0, 1], on the model's device.
            truncation: The factor on the noise, in [0, 1]. Lower values give more typical and less diverse images.
            reference: A path or a PIL image to fuse with every prompt.
            best_of: Candidates per image, from 1 to 64. The one most similar to the prompt is kept.
            judge: The run or file of an ALBEF that ranks the candidates instead of the model's encoder.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if output_type not in ("pil", "tensor"):
            raise UserError(f"output_type must be pil or tensor, got {output_type!r}.")
        if latents is not None and best_of > 1:
            raise UserError("Pass latents or best_of, not both: best_of selects among latents of its own.")
        noise = None if latents is None else convert_latents(latents, self.noise_dim)
        prompts = expand_prompts(prompts, count, images_per_prompt, None if noise is None else len(noise))
        batch_size = self.resolve_batch_size(batch_size)
        options = self.build_options(truncation, reference, best_of, judge)
        self.tokenizer.warn_about_dropped_tokens(prompts)

        def generate_rows(rows: slice) -> GeneratedBatch:
            batch_noise = None if noise is None else noise[rows]
            return self.generate_on_device(prompts[rows], range(len(prompts))[rows], seed, options, batch_noise)

        batches = (generate_rows(slice(start, start + batch_size)) for start in range(0, len(prompts), batch_size))
        if output_type == "tensor":
            no_images = torch.empty(0, self.size, self.size, 3, dtype=torch.uint8, device=self.device_context.device)
            return torch.cat([no_images, *(batch.images_uint8 for batch in batches)]).permute(0, 3, 1, 2) / 255
        return ImageList(array.to_pil_image() for batch in iter_cpu_batches(batches) for array in batch.to_arrays())

    def sample_latents(self, count: int, seed: int = 0) -> Tensor:
        """Return the latents [count, noise_dim] that `generate` draws for `seed`, as float32 on the CPU."""
        validate_range("count", count, 1, MAX_IMAGE_COUNT)
        return sample_noise(range(count), seed, self.noise_dim)[0]

    def push_to_hub(self, repository: str, *, private: bool = True) -> str:
        """Upload the model's file and a generated card to the Hugging Face repository OWNER/NAME. Returns its URL."""
        repository = parse_repository_id(repository)
        weights = self.path.read_bytes()
        if hashlib.sha256(weights).hexdigest() != self.checksum:
            raise UserError(f"{self.path} has changed since it was loaded. Load it again.")
        card = build_model_card(self.path, self.checksum, self.size, self.is_unconditional, repository)
        return upload_model(repository, weights, card, private)

    def explain(
        self,
        prompt: str = "",
        seed: int = 0,
        number: int = 0,
        *,
        truncation: float = 1,
        reference: ReferenceImage = None,
        best_of: int = 1,
        judge: ScorerSource = None,
    ) -> Explanation:
        """Return the stages, attention maps and write gates of the image that `generate` returns at index `number`.

        The other arguments are those of `generate`.
        """
        words = [token.text for token in self.tokenizer.classify_tokens(prompt) if token.state == ENCODED]
        options = self.build_options(truncation, reference, best_of, judge)
        token_ids = self.tokenizer.encode_batch([prompt])
        image_embedding = self._encode_reference(options)
        noise, (png_metadata,) = self._select_noise([prompt], [number], seed, options, image_embedding)
        return build_explanation(self.sampler, words, token_ids, noise, image_embedding, png_metadata)

    def interpolate(
        self,
        prompts: str | Sequence[str] = "",
        seeds: int | Sequence[int] = 0,
        frames: int = 16,
        number: int = 0,
        *,
        truncation: float = 1,
        reference: ReferenceImage = None,
    ) -> Animation:
        """Interpolate through several prompts, several seeds, or equally many of both.

        Args:
            prompts: One prompt for all keyframes, or one per keyframe.
            seeds: One seed for all keyframes, or one per keyframe.
            frames: Steps from one keyframe to the next. The total is at most 1,024.
            number: Each keyframe is the image that `generate` returns at this index.
            truncation: As in `generate`.
            reference: As in `generate`.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        seeds = [seeds] if isinstance(seeds, int) else list(seeds)
        keyframe_count = max(len(prompts), len(seeds))
        if keyframe_count < 2 or not {len(prompts), len(seeds)} <= {1, keyframe_count}:
            raise UserError(
                "To interpolate, pass several prompts, several seeds, or equally many of both. "
                f"Got len(prompts)={len(prompts)} and len(seeds)={len(seeds)}."
            )
        validate_range("frames * (keyframes - 1)", frames * (keyframe_count - 1), 1, MAX_INTERPOLATION_STEPS)
        options = self.build_options(truncation, reference)
        token_ids = self.tokenizer.encode_batch(prompts).expand(keyframe_count, -1)
        noise_by_seed = [sample_noise([number], seed, self.generator.noise_dim, options.truncation) for seed in seeds]
        noise = torch.cat(noise_by_seed, dim=1)[0].expand(keyframe_count, -1)
        image_embedding = self._encode_reference(options)
        animation = generate_interpolation(self.sampler, token_ids, noise, frames, image_embedding)
        png_metadata = {"caption": " / ".join(prompts), "seed": " ".join(map(str, seeds)), CHECKSUM_KEY: self.checksum}
        attach_png_metadata(animation[0], png_metadata | options.to_metadata())
        return animation


def load(path: PathLike = BUNDLED_MODEL_NAME, device: str | None = None, precision: Precision = "auto") -> Model:
    """Load a text-to-image model. Loading executes no code from the file.

    Args:
        path: A run directory, a model file, `RUN@STEP`, `RUN@best`, `hf://OWNER/NAME`, or `bundled`.
        device: A torch device such as `cpu` or `cuda`. None selects a GPU if there is one.
        precision: `auto`, `float32`, `bfloat16` or `float16`.
    """
    if precision not in get_args(Precision):
        raise UserError(f"precision must be one of {', '.join(get_args(Precision))}, got {precision!r}.")
    device_context = DeviceContext.select(device, precision)
    model_path = resolve_model_path(path)
    # A run in progress can replace the file between two reads, so retry until its checksum is unchanged.
    while True:
        with translate_load_errors(model_path), translate_oom_error(LOAD_OOM_HINT):
            checksum = hash_file(model_path)
            metadata = read_metadata(model_path)
            encoder = load_encoder(model_path)
            generator = load_generator(model_path, encoder.config.width)
            if hash_file(model_path) == checksum:
                return Model(encoder, generator, device_context, checksum, metadata["training"], model_path)
