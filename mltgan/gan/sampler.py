"""Inference from token ids and noise to images, in fixed-size micro-batches and with BatchNorm folded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mltgan.data.image_tensors import to_uint8_images
from mltgan.encoder.encoder import Encoder
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.gan.base_generator import BaseGenerator, GeneratorOutput
from mltgan.gan.blocks import fuse_batch_norms
from mltgan.runtime.device import DeviceContext

MAX_MICRO_BATCH_SIZE = 32
# Output pixels per micro-batch. A CPU is fastest while the activations fit in its cache.
CPU_MICRO_BATCH_PIXELS = 2**18
CPU_DETAIL_MICRO_BATCH_PIXELS = 2**19  # A detail block has few channels per output pixel.
MPS_MICRO_BATCH_PIXELS = 2**20
# A CUDA GPU needs large batches to hide the kernel launches. At twice the pixels, `paper` would have 2**31 activations
# in one tensor, which exceeds 32-bit indexing.
MAX_CUDA_MICRO_BATCH_SIZE = 256
MAX_CUDA_MICRO_BATCH_PIXELS = 2**23
# `paper` needs about an eighth of this in 16 bits. The rest is left to the training run that a sampler validates.
CUDA_MEMORY_BYTES_PER_PIXEL = 4096


class Conditioning(NamedTuple):
    """The generator's inputs other than the noise."""

    condition: Tensor  # [batch, text_dim]
    text: TextEmbeddings

    def interpolate(self, other: Conditioning, weights: Tensor) -> Conditioning:
        """Interpolate each row linearly, from `self` at weight 0 to `other` at weight 1. `weights` is [batch].

        The dynamic memory gets the words of both captions, and each caption's weight scales its words' attention.
        """
        end_weights = weights[:, None]
        start_word_weights = (1 - end_weights).expand_as(self.text.padding_mask)
        end_word_weights = end_weights.expand_as(other.text.padding_mask)
        text = TextEmbeddings(
            words=torch.cat([self.text.words, other.text.words], 1),
            padding_mask=torch.cat([self.text.padding_mask, other.text.padding_mask], 1),
            sentence=self.text.sentence.lerp(other.text.sentence, end_weights),
            word_weights=torch.cat([start_word_weights, end_word_weights], 1),
        )
        return Conditioning(self.condition.lerp(other.condition, end_weights), text)


def select_micro_batch_size(device: torch.device, resolution: int, has_detail_block: bool = False) -> int:
    """Return the images per micro-batch, which depends on the device and on nothing that changes between calls."""
    max_size = MAX_MICRO_BATCH_SIZE
    cpu_pixel_budget = CPU_DETAIL_MICRO_BATCH_PIXELS if has_detail_block else CPU_MICRO_BATCH_PIXELS
    pixel_budget = cpu_pixel_budget if device.type == "cpu" else MPS_MICRO_BATCH_PIXELS
    if device.type == "cuda":
        max_size = MAX_CUDA_MICRO_BATCH_SIZE
        memory_pixels = torch.cuda.get_device_properties(device).total_memory // CUDA_MEMORY_BYTES_PER_PIXEL
        pixel_budget = min(MAX_CUDA_MICRO_BATCH_PIXELS, 2 ** (memory_pixels.bit_length() - 1))
    return min(max_size, max(1, pixel_budget // resolution**2))


class Sampler:
    """Runs `encoder`, which must be on the device and in eval mode, and a fused copy of `generator`."""

    def __init__(self, encoder: Encoder, generator: BaseGenerator, device_context: DeviceContext) -> None:
        self.encoder = encoder
        self.device_context = device_context
        use_winograd = device_context.device.type == "cpu" and device_context.dtype == torch.float32
        self.generator = device_context.move_module(fuse_batch_norms(generator, device_context.dtype, use_winograd))
        config = generator.config
        self.micro_batch_size = select_micro_batch_size(
            device_context.device, config.resolution, bool(config.detail_width)
        )

    def sample(self, token_ids: Tensor, noise: Tensor, image_embedding: Tensor | None = None) -> Tensor:
        """Return uint8 images [batch, resolution, resolution, 3] on the device.

        `token_ids` [batch, tokens] and `noise` [batch, noise_dim] may be on any device. See `encode_text` for
        `image_embedding`.
        """

        def sample_micro_batch(micro_batch_token_ids: Tensor, micro_batch_noise: Tensor) -> Tensor:
            conditioning = self.encode_text(micro_batch_token_ids, image_embedding)
            return self.generate_uint8(conditioning, micro_batch_noise)

        return self.map_micro_batches(sample_micro_batch, token_ids, noise)

    def map_micro_batches(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Call `function` on micro-batches of `inputs`, moved to the device, and concatenate the results.

        Kernels sum in an order that depends on the batch size, which in bfloat16 changes a pixel by up to 5 of 255
        levels. Every micro-batch therefore has `micro_batch_size` rows, and the last is padded by repeating a row.
        """
        outputs = []
        for chunks in zip(*(tensor.split(self.micro_batch_size) for tensor in inputs), strict=True):
            outputs.append(function(*map(self._prepare_micro_batch, chunks)))
        return torch.cat(outputs)[: len(inputs[0])]

    def _prepare_micro_batch(self, rows: Tensor) -> Tensor:
        """Pad `rows` to `micro_batch_size` and move them to the device, without synchronizing with it."""
        padding = rows[-1:].expand(self.micro_batch_size - len(rows), *rows.shape[1:])
        micro_batch = torch.cat([rows, padding])
        if micro_batch.is_cpu and self.device_context.device.type == "cuda":
            micro_batch = micro_batch.pin_memory()
        return self.device_context.move_tensor(micro_batch)

    @torch.no_grad()
    def encode_text(self, token_ids: Tensor, image_embedding: Tensor | None = None) -> Conditioning:
        """Encode `token_ids` [batch, tokens]. A reference `image_embedding` [1, text_dim] is fused with every row."""
        text = self.encoder.text(token_ids)
        if image_embedding is not None:
            image_embedding = image_embedding.expand_as(text.sentence)
        return Conditioning(self.encoder.compute_condition(text.sentence, image_embedding), text)

    @torch.no_grad()
    def run_generator(self, conditioning: Conditioning, noise: Tensor, all_stages: bool) -> GeneratorOutput:
        """Run the generator on one batch, under autocast."""
        with self.device_context.autocast():
            return self.generator(conditioning.condition, conditioning.text, noise, all_stages)

    def generate_uint8(self, conditioning: Conditioning, noise: Tensor) -> Tensor:
        """Return the final stage's images for one batch, as uint8 [batch, resolution, resolution, 3]."""
        output = self.run_generator(conditioning, noise, all_stages=False)
        return to_uint8_images(output.images[-1])
