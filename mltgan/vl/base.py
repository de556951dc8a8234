"""The interface that training and evaluation use for every vision-language model, and the config that builds one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from mltgan.backbones.base import Backbone
from mltgan.backbones.resnet import ResNetArchitecture
from mltgan.config.fields import BaseConfig, ImageSize, TokenCount
from mltgan.config.task_specs import TASK_SPECS, TaskSpec, VlModelName, VlTask
from mltgan.config.vl_schema import AlbefConfig, McbConfig, TransformerConfig
from mltgan.data.records import Example
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.training.optimizer_step import Losses
from mltgan.vl.batching import DeviceBatch
from mltgan.vl.embedding_queue import EmbeddingQueue, ItcEmbeddings


class ModelConfig(BaseConfig):
    """Everything that is needed to build a model. Model files store it."""

    model: VlModelName
    task: VlTask
    image_size: ImageSize
    max_tokens: TokenCount
    text_only: bool
    vocabulary: list[str]
    answers: list[str]  # The answer vocabulary, or the task's class names.

    @property
    def task_spec(self) -> TaskSpec:
        """The properties of `task`."""
        return TASK_SPECS[self.task]


class AlbefModelConfig(ModelConfig):
    """The config of an ALBEF model, with the dimensions of its two backbones."""

    model: Literal["albef"] = "albef"
    albef: AlbefConfig
    vision: TransformerConfig
    text: TransformerConfig


class McbModelConfig(ModelConfig):
    """The config of an MCB model, with the architecture of its backbone."""

    model: Literal["mcb"] = "mcb"
    mcb: McbConfig
    architecture: ResNetArchitecture
    split_underscores: bool = True  # See `Vocabulary`.


class ModelOutput(NamedTuple):
    """The result of `VisionLanguageModel.predict`."""

    scores: Tensor  # [batch, option]: logits, with -inf after an example's last option.
    heatmap: Tensor | None  # [batch, image, row, column]: MCB's attention, or ALBEF's Grad-CAM or ITC heatmap.


class LossOutput(NamedTuple):
    """The result of `VisionLanguageModel.compute_losses`."""

    losses: Losses  # The names are keys of log.jsonl.
    teacher_embeddings: ItcEmbeddings | None = None  # This rank's rows, which the training task enqueues.


class VisionLanguageModel(nn.Module, ABC):
    """A model for one task. It holds no training state: `VlTrainingTask` owns the teacher and the queue."""

    config: AlbefModelConfig | McbModelConfig
    vision: Backbone
    has_frozen_vision: bool

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    def get_options(self, example: Example) -> Sequence[Any]:
        """Return the boxes or answers that `predict` scores for `example`, in the order of the scores."""
        return example.candidates or example.choices or self.config.answers

    def build_teacher(self, epoch_size: int) -> MomentumTeacher[Any] | None:
        """Return a new momentum teacher, or None if the losses use none. `epoch_size` is in examples."""
        return None

    def build_queue(self) -> EmbeddingQueue | None:
        """Return a new queue of contrastive negatives, or None if the losses use none."""
        return None

    def clamp_parameters(self) -> None:
        """Clamp any constrained parameter to its range, in place. The training task calls this before each step."""

    @property
    def max_prediction_tokens(self) -> int:
        """The sequence length to which `predict` truncates a text. Training truncates to `config.max_tokens`."""
        return self.config.max_tokens

    @abstractmethod
    def count_tokens(self, text: str) -> int:
        """Return the sequence length of `text`, before truncation."""

    @abstractmethod
    def compute_losses(
        self, batch: DeviceBatch, teacher: MomentumTeacher[Any] | None, queue: EmbeddingQueue | None
    ) -> LossOutput:
        """Return the training losses. This modifies no parameter, and only reads `teacher` and `queue`."""

    @abstractmethod
    def predict(self, batch: DeviceBatch, with_heatmap: bool = False) -> ModelOutput:
        """Score each example's options. Without `with_heatmap`, a heatmap is returned only if it is a by-product."""
