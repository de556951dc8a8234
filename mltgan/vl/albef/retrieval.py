"""ALBEF for pretraining and retrieval, and its losses (Li et al. 2021, sections 3.2 and 3.3).

The losses are image-text contrastive (ITC), image-text matching (ITM) and masked language modeling (MLM).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.layers.bert import KeyValues, MlmHead
from mltgan.layers.contrastive_loss import compute_masked_mean, sample_negatives
from mltgan.layers.distillation_loss import compute_distilled_losses
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.vl.albef.model import AlbefModel, TextFeatures
from mltgan.vl.base import AlbefModelConfig, LossOutput
from mltgan.vl.batching import DeviceBatch
from mltgan.vl.embedding_queue import EmbeddingQueue, ItcEmbeddings

INITIAL_TEMPERATURE = 0.07
MIN_TEMPERATURE = 0.001
MAX_TEMPERATURE = 0.5
MATCH_LABEL = 1  # The ITM head's class for a matching pair.


class ItcOutput(NamedTuple):
    """The ITC loss, and its logits [batch, batch] without the queue's columns."""

    loss: Tensor
    image_to_text_logits: Tensor
    text_to_image_logits: Tensor


class UnimodalFeatures(NamedTuple):
    """The outputs of the image and text encoders, before fusion."""

    image_states: Tensor  # [image, 1 + patch, channel]
    text: TextFeatures
    embeddings: ItcEmbeddings  # One row per example.


def compute_itc_logits(queries: Tensor, keys: Tensor, temperature: Tensor | float = INITIAL_TEMPERATURE) -> Tensor:
    """Return the float32 logits [..., query, key] of the embeddings [..., query, channel] and [..., key, channel]."""
    # Dividing by the temperature would magnify the rounding errors of mixed precision.
    with torch.autocast(queries.device.type, enabled=False):
        return queries @ keys.mT / temperature


def compute_itc_loss(
    embeddings: ItcEmbeddings,
    teacher_embeddings: ItcEmbeddings,
    class_ids: Tensor,
    queue: EmbeddingQueue,
    temperature: Tensor,
    distillation_weight: float,
) -> ItcOutput:
    """Return the ITC loss with momentum distillation, averaged over both directions.

    The keys are the teacher's embeddings of this batch, then the queue's. All keys with the query's class id share
    the target probability equally.
    """
    is_positive = class_ids[:, None] == torch.cat([class_ids, queue.class_ids])
    labels = is_positive / is_positive.sum(1, keepdim=True)

    def compute_direction(queries: Tensor, teacher_queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        logits = compute_itc_logits(queries, keys, temperature)
        teacher_logits = None
        if distillation_weight:
            teacher_logits = compute_itc_logits(teacher_queries, keys, temperature.detach())
        loss = compute_distilled_losses(logits, labels, teacher_logits, distillation_weight).mean()
        return loss, logits[:, : len(class_ids)]

    text_keys = torch.cat([teacher_embeddings.text, queue.text_embeddings])
    image_keys = torch.cat([teacher_embeddings.image, queue.image_embeddings])
    image_loss, image_to_text_logits = compute_direction(embeddings.image, teacher_embeddings.image, text_keys)
    text_loss, text_to_image_logits = compute_direction(embeddings.text, teacher_embeddings.text, image_keys)
    return ItcOutput(torch.stack([image_loss, text_loss]).mean(), image_to_text_logits, text_to_image_logits)


def compute_itm_loss(logits: Tensor, has_negative: Tensor) -> Tensor:
    """Return the ITM loss: the mean cross-entropy of the match classifier.

    Args:
        logits: [3 * batch, 2]: the positive pairs, the pairs with a negative text, then those with a negative image.
        has_negative: [2, batch], for the negative texts and images. Where it is False, that pair is excluded.
    """
    is_positive = torch.arange(len(logits), device=logits.device) < has_negative.shape[1]
    losses = functional.cross_entropy(logits.float(), is_positive.long(), reduction="none")
    return compute_masked_mean(losses, functional.pad(has_negative, (0, 0, 1, 0), value=True).flatten())


class AlbefForRetrieval(AlbefModel):
    """ALBEF with the ITC projections, the ITM head and the MLM head. Its scores are ITM logits: no match, match."""

    def __init__(self, config: AlbefModelConfig) -> None:
        super().__init__(config)
        self.add_itc_projections()
        self.temperature = nn.Parameter(torch.tensor(INITIAL_TEMPERATURE))
        self.itm_head = nn.Linear(config.text.hidden_size, 2)
        self.mlm_head = MlmHead(len(config.vocabulary), config.text)

    def build_queue(self) -> EmbeddingQueue | None:
        """Return a new queue of ITC negatives, on this model's device."""
        return EmbeddingQueue(self.config.albef.queue_size, self.config.albef.projection_size).to(self.device)

    def clamp_parameters(self) -> None:
        """Clamp the ITC temperature, in pretraining only."""
        if self.config.task_spec.uses_mlm:
            self.temperature.detach().clamp_(MIN_TEMPERATURE, MAX_TEMPERATURE)

    def compute_itm_logits(
        self,
        text: TextFeatures,
        key_values: list[KeyValues],
        image_indices: Tensor,
        attention_weights: list[Tensor] | None = None,
    ) -> Tensor:
        """Return the ITM logits [batch, 2]. `image_indices` [batch] is each text's row of `key_values`."""
        hidden_states = self.fuse(text, key_values, image_indices[None], attention_weights, cls_only=True)
        return self.itm_head(hidden_states[:, 0]).float()

    def compute_mlm_logits(
        self, masked_token_ids: Tensor, masked_indices: Tensor, key_values: list[KeyValues], image_indices: Tensor
    ) -> Tensor:
        """Return the MLM logits [masked token, vocab_size], only at `masked_indices` of the flattened batch."""
        hidden_states = self.fuse(self.encode_text(masked_token_ids), key_values, image_indices[None])
        masked_states = hidden_states.flatten(0, 1).index_select(0, masked_indices)
        return self.mlm_head(masked_states, self.text.embeddings)

    def compute_scores(
        self,
        batch: DeviceBatch,
        text: TextFeatures,
        key_values: list[KeyValues],
        attention_weights: list[Tensor] | None = None,
    ) -> Tensor:
        return self.compute_itm_logits(text, key_values, batch.image_indices[0], attention_weights)

    def get_grad_cam_targets(self, scores: Tensor) -> Tensor:
        """Return the match logit, even where the prediction is no match."""
        return scores[:, MATCH_LABEL]

    def compute_losses(
        self, batch: DeviceBatch, teacher: MomentumTeacher[Any] | None, queue: EmbeddingQueue | None
    ) -> LossOutput:
        """Return the losses `contrastive` (ITC), `match` (ITM) and, in pretraining, `masked_words` (MLM)."""
        assert teacher is not None
        assert queue is not None
        token_ids = self.tokenizer.encode_texts(batch.texts)
        features = self._encode_unimodal(batch, token_ids)
        with torch.no_grad():
            teacher_features = teacher.model._encode_unimodal(batch, token_ids)
        itc = compute_itc_loss(
            features.embeddings, teacher_features.embeddings, batch.class_ids, queue, self.temperature, teacher.weight
        )
        key_values = self.fusion.project_key_values(features.image_states)
        losses = {
            "contrastive": self.config.albef.contrastive_weight * itc.loss,
            "match": self._compute_itm_loss(batch, features.text, key_values, itc),
        }
        if self.config.task_spec.uses_mlm:
            losses["masked_words"] = self._compute_mlm_loss(
                token_ids, key_values, batch.image_indices[0], teacher, teacher_features.image_states
            )
        return LossOutput(losses, teacher_features.embeddings)

    def _encode_unimodal(self, batch: DeviceBatch, token_ids: Tensor) -> UnimodalFeatures:
        image_states = self.encode_images(batch)
        text = self.encode_text(token_ids)
        image_embeddings = self.compute_image_embeddings(image_states[:, 0]).index_select(0, batch.image_indices[0])
        text_embeddings = self.compute_text_embeddings(text)
        return UnimodalFeatures(image_states, text, ItcEmbeddings(image_embeddings, text_embeddings))

    def _sample_negatives(self, itc_logits: Tensor, class_ids: Tensor, is_match: Tensor) -> tuple[Tensor, Tensor]:
        """Hard negative mining: sample in proportion to softmax(`itc_logits`). If it is disabled, sample uniformly.

        `is_match` [batch, batch] marks the pairs that are not negatives. It includes those with equal `class_ids`.
        """
        if not self.config.albef.hard_negatives:
            itc_logits = torch.zeros_like(itc_logits)
        negative_indices, _ = sample_negatives(itc_logits.masked_fill(is_match, -torch.inf), class_ids)
        return negative_indices, ~is_match.all(1)

    def _compute_itm_loss(
        self, batch: DeviceBatch, text: TextFeatures, key_values: list[KeyValues], itc: ItcOutput
    ) -> Tensor:
        class_ids = batch.class_ids
        # Images share phrases such as "person", and the most similar pair of another image is often a true match.
        is_match = class_ids[:, None] == class_ids if batch.is_match is None else batch.is_match
        negative_text_rows, has_negative_text = self._sample_negatives(itc.image_to_text_logits, class_ids, is_match)
        negative_image_rows, has_negative_image = self._sample_negatives(
            itc.text_to_image_logits, class_ids, is_match.T
        )
        positive_rows = torch.arange(len(batch.examples), device=self.device)
        text_rows = torch.cat([positive_rows, negative_text_rows, positive_rows])
        image_rows = torch.cat([positive_rows, positive_rows, negative_image_rows])
        logits = self.compute_itm_logits(text.select_rows(text_rows), key_values, batch.image_indices[0, image_rows])
        return compute_itm_loss(logits, torch.stack([has_negative_text, has_negative_image]))

    def _compute_mlm_loss(
        self,
        token_ids: Tensor,
        key_values: list[KeyValues],
        image_indices: Tensor,
        teacher: MomentumTeacher[AlbefForRetrieval],
        teacher_image_states: Tensor,
    ) -> Tensor:
        """Return the mean distilled cross-entropy of the masked tokens, or 0 if no token was masked."""
        masked_token_ids, masked_indices = self.tokenizer.mask_tokens(token_ids)
        masked_indices = masked_indices.to(self.device)

        def compute_teacher_logits(teacher_model: AlbefForRetrieval) -> Tensor:
            teacher_key_values = teacher_model.fusion.project_key_values(teacher_image_states)
            return teacher_model.compute_mlm_logits(masked_token_ids, masked_indices, teacher_key_values, image_indices)

        logits = self.compute_mlm_logits(masked_token_ids, masked_indices, key_values, image_indices)
        teacher_logits = teacher.predict(compute_teacher_logits)
        labels = token_ids.to(self.device).flatten()[masked_indices]
        losses = compute_distilled_losses(logits, labels, teacher_logits, teacher.weight)
        return losses.sum() / max(1, len(masked_indices))
