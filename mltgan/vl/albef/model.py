"""What all ALBEF models share: a ViT, BERT's first layers as the text encoder, and its next as the fusion encoder."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.vit import VisionTransformer
from mltgan.config.vl_schema import TransformerConfig
from mltgan.layers.bert import BertEncoder, BertLayer, KeyValueProjection, KeyValues
from mltgan.layers.sequence_packing import select_layout
from mltgan.training.momentum_teacher import MomentumTeacher
from mltgan.vl.albef.grad_cam import compute_grad_cam_heatmap
from mltgan.vl.albef.tokenizer import WordPieceTokenizer
from mltgan.vl.base import AlbefModelConfig, ModelOutput, VisionLanguageModel
from mltgan.vl.batching import DeviceBatch


class TextFeatures(NamedTuple):
    """The output of the text encoder."""

    hidden_states: Tensor  # [batch, position, channel]. Position 0 is [CLS].
    attention_mask: Tensor  # [batch, position], True at tokens and False at padding.

    def select_rows(self, indices: Tensor) -> TextFeatures:
        """Return the batch rows at `indices`, which may repeat."""
        return TextFeatures(self.hidden_states.index_select(0, indices), self.attention_mask.index_select(0, indices))

    def compute_mean_states(self) -> Tensor:
        """Return the mean state [batch, channel] of each text's tokens."""
        token_weights = self.attention_mask / self.attention_mask.sum(1, keepdim=True)
        return (self.hidden_states * token_weights[..., None]).sum(1)


class FusionEncoder(nn.Module):
    """BERT layers with cross-attention to a source sequence: an image or, in the answer decoder, a question.

    It has `block_count` blocks of one layer per source. With `source_count=2` (NLVR), the paired layers of a block
    attend to one image each, and share their key and value projection.
    """

    def __init__(
        self, config: TransformerConfig, source_size: int, block_count: int, dropout: float, source_count: int = 1
    ) -> None:
        super().__init__()
        self.source_count = source_count
        self.cross_key_values = nn.ModuleList(KeyValueProjection(source_size, config) for _ in range(block_count))
        self.layers = nn.ModuleList(
            BertLayer(config, dropout, add_cross_attention=True) for _ in range(source_count * block_count)
        )

    def project_key_values(self, source_states: Tensor) -> list[KeyValues]:
        """Return each block's keys and values of `source_states` [source, position, source_size]."""
        return [projection(source_states) for projection in self.cross_key_values]

    def forward(
        self,
        text: TextFeatures,
        attention_mask: Tensor,
        key_values: list[KeyValues],
        source_indices: Tensor,
        cross_attention_mask: Tensor | None = None,
        attention_weights_by_block: dict[int, list[Tensor]] | None = None,
        cls_only: bool = False,
    ) -> Tensor:
        """Return the fused hidden states [batch, position, channel].

        Args:
            text: The input states.
            attention_mask: The self-attention mask. It broadcasts to [batch, head, query, key].
            key_values: The result of `project_key_values`.
            source_indices: [source_count, batch]: the rows of `key_values` that each text attends to.
            cross_attention_mask: The mask of those rows. It broadcasts like `attention_mask`.
            attention_weights_by_block: Lists to which the cross-attention weights of those blocks are appended.
            cls_only: The last layer computes only the [CLS] position, and the result is [batch, 1, channel].
        """
        attention_weights_by_block = attention_weights_by_block or {}
        layout = select_layout(text.attention_mask)
        hidden_states = layout.pack(text.hidden_states)
        for layer_index, layer in enumerate(self.layers):
            block_index, source_index = divmod(layer_index, self.source_count)
            is_last_layer = layer_index == len(self.layers) - 1
            hidden_states = layer(
                hidden_states,
                layout,
                attention_mask,
                cross_key_values=key_values[block_index].select_rows(source_indices[source_index]),
                cross_attention_mask=cross_attention_mask,
                attention_weights=attention_weights_by_block.get(block_index),
                cls_only=cls_only and is_last_layer,
            )
        return hidden_states if cls_only else layout.unpack(hidden_states)


class AlbefModel(VisionLanguageModel):
    """ALBEF's three encoders (Li et al. 2021, section 3.1). Subclasses add a task's head and losses."""

    config: AlbefModelConfig
    vision: VisionTransformer

    def __init__(self, config: AlbefModelConfig) -> None:
        super().__init__()
        albef = config.albef
        self.config = config
        self.has_frozen_vision = albef.frozen_vision
        max_tokens = min(config.max_tokens, config.text.max_position_embeddings)
        self.tokenizer = WordPieceTokenizer(config.vocabulary, max_tokens)
        self.vision = VisionTransformer(config.image_size, config.vision, albef.vision_layers, albef.pooled_grid_size)
        self.text = BertEncoder(len(config.vocabulary), config.text, albef.text_layers, albef.dropout)
        self.fusion = FusionEncoder(
            config.text, config.vision.hidden_size, albef.fusion_layers, albef.dropout, config.task_spec.image_count
        )
        self.vision.requires_grad_(not albef.frozen_vision)
        self.text.embeddings.requires_grad_(not albef.frozen_layers)
        self.text.layers[: albef.frozen_layers].requires_grad_(False)

    def add_itc_projections(self) -> None:
        """Create the layers of `compute_image_embeddings` and `compute_text_embeddings`, in a model that uses ITC."""
        self.image_projection = nn.Linear(self.config.vision.hidden_size, self.config.albef.projection_size)
        self.text_projection = nn.Linear(self.config.text.hidden_size, self.config.albef.projection_size)

    def build_teacher(self, epoch_size: int) -> MomentumTeacher[Any] | None:
        """Return an EMA copy of this model, whose outputs are the soft targets of momentum distillation."""
        albef = self.config.albef
        ramp_samples = albef.distillation_ramp_epochs * epoch_size
        return MomentumTeacher(self, albef.teacher_ema_decay, albef.distillation_weight, ramp_samples)

    @property
    def max_prediction_tokens(self) -> int:
        """As in ALBEF's code, only retrieval truncates its test texts. The other tasks' limit is BERT's."""
        if self.config.task_spec.is_retrieval:
            return self.tokenizer.max_tokens
        return self.config.text.max_position_embeddings

    def count_tokens(self, text: str) -> int:
        return self.tokenizer.count_tokens(text)

    def encode_images(self, batch: DeviceBatch) -> Tensor:
        """Return the ViT's hidden states [image, 1 + patch, channel], with the class token first."""
        regions, pooled = batch.extract_features(self.vision)
        return torch.cat([pooled[:, None], regions.flatten(2).mT], 1)

    def encode_text(self, token_ids: Tensor) -> TextFeatures:
        """Run the text encoder on `token_ids` [batch, position], which may be on any device."""
        token_ids = token_ids.to(self.device)
        attention_mask = token_ids != self.tokenizer.pad_token_id
        return TextFeatures(self.text(token_ids, attention_mask), attention_mask)

    def compute_image_embeddings(self, image_tokens: Tensor) -> Tensor:
        """Map the ViT's `image_tokens` [..., channel] to ITC embeddings: float32, with unit L2 norm."""
        return functional.normalize(self.image_projection(image_tokens.float()).float(), dim=-1)

    def compute_text_embeddings(self, text: TextFeatures) -> Tensor:
        """Map the [CLS] states of `text` to ITC embeddings [batch, projection_size]: float32, with unit L2 norm."""
        return functional.normalize(self.text_projection(text.hidden_states[:, 0]).float(), dim=1)

    def encode_batch(self, batch: DeviceBatch, max_tokens: int | None = None) -> tuple[TextFeatures, list[KeyValues]]:
        """Return the inputs of `fuse`: the encoded texts, and the keys and values of the distinct images."""
        text = self.encode_text(self.tokenizer.encode_texts(batch.texts, max_tokens))
        key_values = self.fusion.project_key_values(self.encode_images(batch))
        return text, key_values

    def fuse(
        self,
        text: TextFeatures,
        key_values: list[KeyValues],
        image_indices: Tensor,
        attention_weights: list[Tensor] | None = None,
        cls_only: bool = False,
    ) -> Tensor:
        """Run the fusion encoder; see `FusionEncoder.forward`. `attention_weights` collects `grad_cam_layer`'s."""
        attention_weights_by_block = {}
        if attention_weights is not None:
            attention_weights_by_block[self.config.albef.grad_cam_layer] = attention_weights
        return self.fusion(
            text,
            text.attention_mask[:, None, None],
            key_values,
            image_indices,
            attention_weights_by_block=attention_weights_by_block,
            cls_only=cls_only,
        )

    @abstractmethod
    def compute_scores(
        self,
        batch: DeviceBatch,
        text: TextFeatures,
        key_values: list[KeyValues],
        attention_weights: list[Tensor] | None = None,
    ) -> Tensor:
        """Return the logits [batch, option] from the result of `encode_batch`."""

    def get_grad_cam_targets(self, scores: Tensor) -> Tensor:
        """Return the score [batch] that Grad-CAM explains: by default, that of the predicted option."""
        return scores.amax(1)

    def predict(self, batch: DeviceBatch, with_heatmap: bool = False) -> ModelOutput:
        text, key_values = self.encode_batch(batch, self.max_prediction_tokens)
        if not with_heatmap:
            return ModelOutput(self.compute_scores(batch, text, key_values), None)
        attention_weights: list[Tensor] = []
        with torch.enable_grad():
            scores = self.compute_scores(batch, text, key_values, attention_weights)
            heatmap = compute_grad_cam_heatmap(
                self.get_grad_cam_targets(scores), attention_weights, text.attention_mask, self.vision.output_grid_size
            )
        return ModelOutput(scores.detach(), heatmap)
