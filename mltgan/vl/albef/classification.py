"""ALBEF for classification: visual entailment, NLVR, and text assignment, which pretrains NLVR's paired layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mltgan.layers.bert import KeyValues
from mltgan.layers.contrastive_loss import (
    compute_cosine_similarities,
    compute_masked_mean,
    compute_multi_positive_loss,
    sample_negatives,
)
from mltgan.layers.distillation_loss import compute_distilled_losses
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.vl.albef.itc_heatmap import compute_itc_heatmap
from mltgan.vl.albef.model import AlbefModel, TextFeatures
from mltgan.vl.albef.retrieval import INITIAL_TEMPERATURE, compute_itc_logits
from mltgan.vl.base import AlbefModelConfig, LossOutput, ModelOutput
from mltgan.vl.batching import DeviceBatch
from mltgan.vl.embedding_queue import EmbeddingQueue


class ClassificationTargets(NamedTuple):
    """The images and the label of each training example."""

    image_indices: Tensor  # [2, batch]
    labels: Tensor  # [batch]
    loss_mask: Tensor  # [batch], False for examples that are excluded from the loss.


@torch.no_grad()
def sample_assignment_targets(
    class_tokens: Tensor, positive_indices: Tensor, class_ids: Tensor, hard_negatives: bool
) -> ClassificationTargets:
    """Sample two images for each caption, with its positive image first (label 0), second (1) or absent (2).

    A caption is excluded from the loss if the batch has no other image.

    Args:
        class_tokens: [batch, channel]: the ViT's class token of each caption's positive image.
        positive_indices: [batch]: the index of that image.
        class_ids: [batch]. Distractors have another class id than the caption.
        hard_negatives: Sample distractors by their similarity to the positive image, not uniformly.
    """
    logits = compute_cosine_similarities(class_tokens, class_tokens).float() / INITIAL_TEMPERATURE
    if not hard_negatives:
        logits = torch.zeros_like(logits)
    first_distractor_rows, has_distractor = sample_negatives(logits, class_ids)
    second_distractor_rows, _ = sample_negatives(logits, class_ids)
    labels = torch.randint_like(positive_indices, 3)
    first_indices = torch.where(labels == 0, positive_indices, positive_indices[first_distractor_rows])
    second_indices = torch.where(labels == 1, positive_indices, positive_indices[second_distractor_rows])
    return ClassificationTargets(torch.stack([first_indices, second_indices]), labels, has_distractor)


class AlbefForClassification(AlbefModel):
    """ALBEF with a classifier on the fused [CLS] state: linear for text assignment, and otherwise an MLP.

    With `albef.itc_classifier`, each image's ITC logit is added to each class's logit, with a weight that is a linear
    function of the text. New cross-attention layers need far more steps than ITC to compare a text with an image.
    """

    def __init__(self, config: AlbefModelConfig) -> None:
        super().__init__(config)
        hidden_size = config.text.hidden_size
        head = nn.Sequential()
        if not config.task_spec.samples_distractors:
            head.append(nn.Linear(hidden_size, hidden_size))
            head.append(nn.ReLU())
        head.append(nn.Linear(hidden_size, len(config.answers)))
        # The state-dict key includes the task's name, so that a run of another task does not load this head.
        self.heads = nn.ModuleDict({config.task: head})
        if config.albef.itc_classifier:
            self.add_itc_projections()
            weight_shape = (len(config.answers), config.task_spec.image_count, hidden_size)
            self.itc_logit_weights = nn.ParameterDict({config.task: torch.zeros(weight_shape)})

    def compute_scores(
        self,
        batch: DeviceBatch,
        text: TextFeatures,
        key_values: list[KeyValues],
        attention_weights: list[Tensor] | None = None,
    ) -> Tensor:
        itc_logits = self._compute_itc_logits(text, batch)
        return self._compute_logits(text, key_values, itc_logits, batch.image_indices, attention_weights)

    def predict(self, batch: DeviceBatch, with_heatmap: bool = False) -> ModelOutput:
        if with_heatmap and self.config.albef.itc_classifier:
            return ModelOutput(super().predict(batch).scores, compute_itc_heatmap(self, batch))
        return super().predict(batch, with_heatmap)

    def compute_losses(
        self, batch: DeviceBatch, teacher: MomentumTeacher[Any] | None, queue: EmbeddingQueue | None
    ) -> LossOutput:
        """Return the losses `class`, a cross-entropy with momentum distillation, and any `contrastive` (ITC)."""
        assert teacher is not None
        image_states = self.encode_images(batch)
        image_indices, labels, loss_mask = self._build_targets(batch, image_states)

        def compute_teacher_logits(teacher_model: AlbefForClassification) -> Tensor:
            teacher_text, teacher_key_values = teacher_model.encode_batch(batch)
            teacher_itc_logits = teacher_model._compute_itc_logits(teacher_text, batch)
            return teacher_model._compute_logits(teacher_text, teacher_key_values, teacher_itc_logits, image_indices)

        teacher_logits = teacher.predict(compute_teacher_logits)
        text = self.encode_text(self.tokenizer.encode_texts(batch.texts))
        itc_logits = self._compute_itc_logits(text, batch)
        logits = self._compute_logits(text, self.fusion.project_key_values(image_states), itc_logits, image_indices)
        class_losses = compute_distilled_losses(logits, labels, teacher_logits, teacher.weight)
        losses = {"class": compute_masked_mean(class_losses, loss_mask)}
        if itc_logits is not None:
            losses["contrastive"] = self.config.albef.contrastive_weight * self._compute_itc_loss(batch, itc_logits)
        return LossOutput(losses)

    def _compute_itc_logits(self, text: TextFeatures, batch: DeviceBatch) -> Tensor | None:
        """Return the logits [batch, image] of each text and each distinct image, or None without `itc_classifier`."""
        if not self.config.albef.itc_classifier:
            return None
        image_embeddings = self.compute_image_embeddings(batch.extract_features(self.vision).pooled)
        return compute_itc_logits(self.compute_text_embeddings(text), image_embeddings)

    def _compute_itc_loss(self, batch: DeviceBatch, itc_logits: Tensor) -> Tensor:
        """Return the mean negative log of the total probability of each text's own images."""
        is_own_image = torch.zeros_like(itc_logits, dtype=torch.bool).scatter_(1, batch.image_indices.T, True)
        mismatch_class = self.config.task_spec.mismatch_class
        is_about_image = torch.tensor([mismatch_class not in example.answers for example in batch.examples])
        return compute_multi_positive_loss(itc_logits, is_own_image & is_about_image[:, None].to(self.device))

    def _build_targets(self, batch: DeviceBatch, image_states: Tensor) -> ClassificationTargets:
        if self.config.task_spec.samples_distractors:
            positive_indices = batch.image_indices[0]
            class_tokens = image_states[positive_indices, 0]
            hard_negatives = self.config.albef.hard_negatives
            return sample_assignment_targets(class_tokens, positive_indices, batch.class_ids, hard_negatives)
        label_indices = [self.config.answers.index(example.answers[0]) for example in batch.examples]
        labels = torch.tensor(label_indices).to(self.device)
        return ClassificationTargets(batch.image_indices, labels, torch.ones_like(labels, dtype=torch.bool))

    def _compute_logits(
        self,
        text: TextFeatures,
        key_values: list[KeyValues],
        itc_logits: Tensor | None,
        image_indices: Tensor,
        attention_weights: list[Tensor] | None = None,
    ) -> Tensor:
        hidden_states = self.fuse(text, key_values, image_indices, attention_weights, cls_only=True)
        logits = self.heads[self.config.task](hidden_states[:, 0]).float()
        if itc_logits is None:
            return logits
        own_itc_logits = itc_logits.gather(1, image_indices[: self.config.task_spec.image_count].T)
        # The mean state varies more between texts than [CLS] does, so a word such as "left" is learned sooner.
        weights = torch.einsum("bd,cid->bci", text.compute_mean_states(), self.itc_logit_weights[self.config.task])
        return logits + (weights.float() * own_itc_logits[:, None]).sum(2)
