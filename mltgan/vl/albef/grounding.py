"""ALBEF for weakly supervised phrase grounding: it trains without boxes, and ranks boxes by a heatmap."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mltgan.layers.contrastive_loss import compute_contrastive_losses
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.vl.albef.itc_heatmap import compute_itc_heatmap
from mltgan.vl.albef.retrieval import AlbefForRetrieval, compute_itc_logits
from mltgan.vl.base import AlbefModelConfig, LossOutput, ModelOutput
from mltgan.vl.batching import DeviceBatch, mask_padded_scores
from mltgan.vl.embedding_queue import EmbeddingQueue
from mltgan.vl.metrics.boxes import compute_grid_coverage

UPSAMPLED_HEATMAP_SIZE = 192


class AlbefForGrounding(AlbefForRetrieval):
    """Scores each candidate box by the sum of the upsampled heatmap inside it, divided by sqrt(area).

    It trains as retrieval, and the heatmap is Grad-CAM of the ITM logit.
    """

    def compute_heatmap(self, batch: DeviceBatch) -> Tensor:
        """Return each phrase's heatmap [batch, 1, row, column]."""
        heatmap = super().predict(batch, with_heatmap=True).heatmap
        assert heatmap is not None
        return heatmap

    def predict(self, batch: DeviceBatch, with_heatmap: bool = False) -> ModelOutput:
        heatmap = self.compute_heatmap(batch)
        row_coverage, column_coverage = compute_grid_coverage(batch.examples, UPSAMPLED_HEATMAP_SIZE)
        row_coverage = row_coverage.to(self.device)
        column_coverage = column_coverage.to(self.device)
        with torch.autocast(self.device.type, enabled=False):
            upsampled_heatmap = functional.interpolate(heatmap, UPSAMPLED_HEATMAP_SIZE, mode="bicubic")[:, 0]
            box_sums = ((row_coverage @ upsampled_heatmap) * column_coverage).sum(2)
        box_areas = row_coverage.sum(2) * column_coverage.sum(2)
        scores = box_sums / box_areas.clamp(min=1).sqrt()
        candidate_counts = [len(example.candidates) for example in batch.examples]
        return ModelOutput(mask_padded_scores(scores, candidate_counts), heatmap)


class AlbefForItcGrounding(AlbefForGrounding):
    """The model of `albef.grounding_method=itc`: the heatmap is the softmax of each patch's ITC logit with the phrase.

    It trains an in-batch ITC loss in which an image's logit is the log-sum-exp of its patches' logits. The fusion
    layers, the teacher and the queue are not used.
    """

    def build_teacher(self, epoch_size: int) -> None:
        return None

    def build_queue(self) -> None:
        return None

    def compute_heatmap(self, batch: DeviceBatch) -> Tensor:
        return compute_itc_heatmap(self, batch)

    def compute_losses(
        self, batch: DeviceBatch, teacher: MomentumTeacher[Any] | None, queue: EmbeddingQueue | None
    ) -> LossOutput:
        """Return the loss `contrastive`. A phrase is no negative of an image that is annotated with it."""
        assert batch.is_match is not None
        text_embeddings = self.compute_text_embeddings(self.encode_text(self.tokenizer.encode_texts(batch.texts)))
        patch_embeddings = self.compute_image_embeddings(self.encode_images(batch)[:, 1:])
        patch_logits = compute_itc_logits(text_embeddings, patch_embeddings.index_select(0, batch.image_indices[0]))
        logits = patch_logits.logsumexp(2)  # [image, phrase]
        is_other_match = batch.is_match.clone().fill_diagonal_(False)
        losses = compute_contrastive_losses(logits.masked_fill(is_other_match, -torch.inf), batch.class_ids)
        return LossOutput({"contrastive": self.config.albef.contrastive_weight * losses.mean()})


def build_grounding_model(config: AlbefModelConfig) -> AlbefForGrounding:
    """Return the model of `config.albef.grounding_method`, with random weights."""
    model_class = AlbefForItcGrounding if config.albef.grounding_method == "itc" else AlbefForGrounding
    return model_class(config)
