"""MCB for phrase grounding (Fukui et al. 2016, section 3.3)."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from mltgan.layers.contrastive_loss import compute_multi_positive_loss
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.vl.base import LossOutput, McbModelConfig, ModelOutput
from mltgan.vl.batching import DeviceBatch, mask_padded_scores, pad_rows
from mltgan.vl.embedding_queue import EmbeddingQueue
from mltgan.vl.mcb.model import McbModel, MultimodalPooling, build_mlp
from mltgan.vl.metrics.boxes import compute_grid_coverage, matches_target


class McbForGrounding(McbModel):
    """Pools the phrase with each candidate box, and scores the result with an MLP."""

    def __init__(self, config: McbModelConfig) -> None:
        super().__init__(config)
        embedding_dim = config.mcb.box_size
        self.box_projection = nn.Linear(self.vision.pooled_channels, embedding_dim)
        self.phrase_projection = nn.Linear(self.lstm.output_dim, embedding_dim)
        self.pooling = MultimodalPooling(config.mcb, (embedding_dim, embedding_dim))
        self.score_mlp = build_mlp(self.pooling.output_dim, config.mcb.hidden_size, 1)

    def predict(self, batch: DeviceBatch, with_heatmap: bool = False) -> ModelOutput:
        feature_maps = self.encode_images(batch)
        # A box's feature is the mean of the feature map's cells, weighted by how much of each it covers.
        row_coverage, column_coverage = compute_grid_coverage(batch.examples, feature_maps.shape[1])
        cell_coverage = (row_coverage[..., None] * column_coverage[..., None, :]).flatten(2)
        cell_weights = functional.normalize(cell_coverage, p=1, dim=2).to(self.device)
        box_embeddings = self.box_projection(cell_weights @ feature_maps.flatten(1, 2))
        phrase_embeddings = self.phrase_projection(self.encode_texts(batch.texts, self.lstm))
        scores = self.score_mlp(self.pooling(box_embeddings, phrase_embeddings[:, None]))[..., 0]
        candidate_counts = [len(example.candidates) for example in batch.examples]
        return ModelOutput(mask_padded_scores(scores, candidate_counts), None)

    def compute_losses(
        self, batch: DeviceBatch, teacher: MomentumTeacher[Any] | None, queue: EmbeddingQueue | None
    ) -> LossOutput:
        """Return the loss `box`. A candidate is positive if it has an IoU of at least 0.5 with a target."""
        rows = []
        for example in batch.examples:
            matches = [matches_target(box, example) for box in example.candidates]
            rows.append(torch.tensor(matches, dtype=torch.bool))
        is_positive = pad_rows(rows).to(self.device)
        return LossOutput({"box": compute_multi_positive_loss(self.predict(batch).scores, is_positive)})
