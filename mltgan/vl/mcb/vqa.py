"""MCB for visual question answering (VQA), multiple choice and entailment (Fukui et al. 2016, section 3.2)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.data.records import Example
from mltgan.layers.contrastive_loss import compute_masked_mean
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.vl.base import LossOutput, McbModelConfig, ModelOutput
from mltgan.vl.batching import DeviceBatch, index_choices, mask_padded_scores
from mltgan.vl.embedding_queue import EmbeddingQueue
from mltgan.vl.mcb.model import McbModel, MultimodalPooling, StackedLstm, build_mlp

IGNORE_INDEX = -1


class McbForVqa(McbModel):
    """Pools the question with each image region to get attention, then pools it with the attended features.

    The head is a linear classifier over the answer vocabulary. Multiple choice has a third pooling, with each choice.
    """

    def __init__(self, config: McbModelConfig) -> None:
        super().__init__(config)
        mcb = config.mcb
        image_dim = self.vision.pooled_channels
        text_dim = self.lstm.output_dim
        self.index_by_answer = {answer: index for index, answer in enumerate(config.answers)}
        if mcb.glimpses:
            self.region_pooling = MultimodalPooling(mcb, (image_dim, text_dim))
            self.attention_mlp = build_mlp(self.region_pooling.output_dim, mcb.hidden_size, mcb.glimpses)
        self.pooling = MultimodalPooling(mcb, (max(1, mcb.glimpses) * image_dim, text_dim))
        if config.task_spec.has_choices:
            self.choice_lstm = StackedLstm(mcb)
            self.choice_pooling = MultimodalPooling(mcb, (self.pooling.output_dim, self.choice_lstm.output_dim))
            self.score_mlp = build_mlp(self.choice_pooling.output_dim, mcb.hidden_size, 1)
        else:
            self.classifier = nn.Linear(self.pooling.output_dim, len(config.answers))

    def predict(self, batch: DeviceBatch, with_heatmap: bool = False) -> ModelOutput:
        feature_maps = self.encode_images(batch)
        questions = self.encode_texts(batch.texts, self.lstm)
        regions = feature_maps.flatten(1, 2)
        attention = self._compute_attention(regions, questions)
        fused = self.pooling((attention @ regions).flatten(1), questions)
        heatmap = (
            attention.mean(1, keepdim=True).unflatten(2, feature_maps.shape[1:3]) if self.config.mcb.glimpses else None
        )
        if self.config.task_spec.has_choices:
            return ModelOutput(self._score_choices(batch, fused), heatmap)
        return ModelOutput(self.classifier(fused).float(), heatmap)

    def compute_losses(
        self, batch: DeviceBatch, teacher: MomentumTeacher[Any] | None, queue: EmbeddingQueue | None
    ) -> LossOutput:
        """Return the loss `answer`: the cross-entropy against one randomly sampled reference answer per example."""
        labels = torch.tensor([self._sample_label(example) for example in batch.examples]).to(self.device)
        scores = self.predict(batch).scores
        losses = functional.cross_entropy(scores, labels, ignore_index=IGNORE_INDEX, reduction="none")
        return LossOutput({"answer": compute_masked_mean(losses, labels != IGNORE_INDEX)})

    def _compute_attention(self, regions: Tensor, questions: Tensor) -> Tensor:
        """Return the weights [batch, glimpse, region]. With `glimpses=0`, they are one uniform glimpse."""
        if not self.config.mcb.glimpses:
            return torch.full_like(regions[:, None, :, 0], 1 / regions.shape[1])
        logits = self.attention_mlp(self.region_pooling(regions, questions[:, None]))
        return logits.float().softmax(1).mT

    def _score_choices(self, batch: DeviceBatch, fused: Tensor) -> Tensor:
        choices, choice_indices = index_choices(batch.examples)
        distinct_features = self.encode_texts(choices, self.choice_lstm)
        choice_features = functional.embedding(choice_indices.to(self.device), distinct_features)
        scores = self.score_mlp(self.choice_pooling(fused[:, None], choice_features))[..., 0]
        return mask_padded_scores(scores, [len(example.choices) for example in batch.examples])

    def _sample_label(self, example: Example) -> int:
        """Return the option index of a random reference answer, or `IGNORE_INDEX` if none is among the options."""
        index_by_answer = self.index_by_answer
        if example.choices:
            index_by_answer = {choice: index for index, choice in enumerate(example.choices)}
        labels = [index_by_answer[answer] for answer in example.answers if answer in index_by_answer]
        if not labels:
            return IGNORE_INDEX
        return labels[int(torch.randint(len(labels), ()))]
