"""Best-of-N re-ranking: ranks each image's candidates by their cosine similarity to the caption."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from mltgan.backbones.base import Backbone
from mltgan.data.image_tensors import to_float_images
from mltgan.gan.sampler import Sampler
from mltgan.inference.prompt_tokenizer import PromptTokenizer


class Scorer(Protocol):
    """Embeds images and captions in one space. `EncoderScorer` and `AlbefScorer` implement it."""

    def __call__(self, images: Tensor) -> Tensor:
        """Return embeddings [batch, dim] of `images` [batch, 3, height, width] in [-1, 1]."""

    def encode_captions(self, captions: Sequence[str]) -> Tensor:
        """Return embeddings [batch, dim]."""


@dataclass
class EncoderScorer:
    """A GAN's own encoder as a `Scorer`.

    It runs in the sampler's fixed-size micro-batches, so that no similarity depends on the batch size.
    """

    sampler: Sampler
    tokenizer: PromptTokenizer
    backbone: Backbone

    def __call__(self, images: Tensor) -> Tensor:
        return self.sampler.map_micro_batches(self.encode_images, images)

    def encode_captions(self, captions: Sequence[str]) -> Tensor:
        return self.sampler.map_micro_batches(self._encode_sentences, self.tokenizer.encode_batch(captions))

    def encode_images(self, images: Tensor) -> Tensor:
        """Return embeddings [batch, dim] in one forward pass. `images` are in [-1, 1], and on the device."""
        return self.sampler.encoder.image.project_pooled(self.backbone(images).pooled)

    def _encode_sentences(self, token_ids: Tensor) -> Tensor:
        return self.sampler.encode_text(token_ids).text.sentence


def select_best_noise(
    candidate_noise: Tensor, captions: Sequence[str], generate_uint8: Callable[[Tensor], Tensor], scorer: Scorer
) -> tuple[Tensor, list[float]]:
    """Return the noise [image, noise_dim] of each image's best candidate, and that candidate's cosine similarity.

    Args:
        candidate_noise: [candidate, image, noise_dim], on the CPU.
        captions: One per image.
        generate_uint8: Maps noise [image, noise_dim] to uint8 images [image, height, width, 3] of `captions`.
        scorer: Runs on the device of those images.
    """
    caption_embeddings = scorer.encode_captions(captions)
    similarities = []
    for noise in candidate_noise:
        image_embeddings = scorer(to_float_images(generate_uint8(noise)))
        similarities.append(functional.cosine_similarity(image_embeddings, caption_embeddings))
    best_similarities, best_indices = torch.stack(similarities).cpu().max(dim=0)
    return candidate_noise[best_indices, torch.arange(len(captions))], best_similarities.tolist()
