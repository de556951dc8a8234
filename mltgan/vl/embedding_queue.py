"""The queue of negatives for the image-text contrastive (ITC) loss, as in MoCo (He et al. 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

NO_CLASS_ID = -1


class ItcEmbeddings(NamedTuple):
    """The image and text embeddings of a batch, each [batch, channel] with unit L2 norm."""

    image: Tensor
    text: Tensor


class EmbeddingQueue(nn.Module):
    """A ring buffer of the momentum teacher's latest embeddings. It starts with random unit vectors."""

    image_embeddings: Tensor  # [queue_size, embedding_dim]
    text_embeddings: Tensor  # [queue_size, embedding_dim]
    class_ids: Tensor  # [queue_size]

    def __init__(self, queue_size: int, embedding_dim: int) -> None:
        super().__init__()
        self.register_buffer("image_embeddings", functional.normalize(torch.randn(queue_size, embedding_dim), dim=1))
        self.register_buffer("text_embeddings", functional.normalize(torch.randn(queue_size, embedding_dim), dim=1))
        self.register_buffer("class_ids", torch.full((queue_size,), NO_CLASS_ID))

    def enqueue(self, embeddings: ItcEmbeddings, class_ids: Tensor, samples_seen: int) -> None:
        """Overwrite the oldest rows, starting at index `samples_seen` modulo the queue size.

        Of a batch that is larger than the queue, only the first rows are stored.
        """
        queue_size = len(self.class_ids)
        row_count = min(len(class_ids), queue_size)
        indices = (samples_seen + torch.arange(row_count, device=class_ids.device)) % max(1, queue_size)
        self.image_embeddings[indices] = embeddings.image[:row_count]
        self.text_embeddings[indices] = embeddings.text[:row_count]
        self.class_ids[indices] = class_ids[:row_count]
