"""The Vision Transformer (ViT, Dosovitskiy et al. 2021), hand-written so that ALBEF does not need `transformers`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.base import Backbone, BackboneFeatures
from mltgan.config.vl_schema import TransformerConfig
from mltgan.layers.attention import compute_attention

PATCH_SIZE = 16


class VitLayer(nn.TransformerEncoderLayer):
    """A pre-norm transformer layer on [batch, position, channel] that takes only its parameters from PyTorch's.

    PyTorch's forward pass transposes to [position, batch, channel], and then multiplies by frozen weights one position
    at a time.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(
            config.hidden_size,
            config.num_attention_heads,
            config.intermediate_size,
            dropout=0,
            layer_norm_eps=config.layer_norm_eps,
        )

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        attention = self.self_attn
        projected = functional.linear(self.norm1(hidden_states), attention.in_proj_weight, attention.in_proj_bias)
        queries, keys, values = projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        context = compute_attention(queries, keys, values)
        hidden_states = hidden_states + attention.out_proj(context.transpose(1, 2).flatten(2))
        return hidden_states + self.linear2(functional.gelu(self.linear1(self.norm2(hidden_states))))


class VisionTransformer(Backbone):
    """A ViT whose `regions` are its patch tokens and whose `pooled` feature is its class token.

    Args:
        image_size: The input resolution, in pixels.
        config: The transformer's dimensions.
        layer_count: The number of transformer layers.
        pooled_grid_size: Above 0, the patch tokens are average-pooled to at most this many per side.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, image_size: int, config: TransformerConfig, layer_count: int, pooled_grid_size: int = 0) -> None:
        super().__init__(image_size)
        hidden_size = config.hidden_size
        self.region_channels = hidden_size
        self.pooled_channels = hidden_size
        self.patch_grid_size = image_size // PATCH_SIZE
        self.output_grid_size = min(pooled_grid_size or self.patch_grid_size, self.patch_grid_size)
        token_count = 1 + self.patch_grid_size**2
        # `Encoder.compute_checksum` hashes these tensors in the sort order of their names, so a rename must keep it.
        self.patch_embedding = nn.Conv2d(3, hidden_size, PATCH_SIZE, PATCH_SIZE)
        self.class_token = nn.Parameter(torch.zeros(1, 1, hidden_size))
        self.position_embeddings = nn.Parameter(torch.empty(1, token_count, hidden_size).normal_(std=0.2))
        self.layers = nn.ModuleList(VitLayer(config) for _ in range(layer_count))
        self.norm = nn.LayerNorm(hidden_size, config.layer_norm_eps)
        # These map [-1, 1] to the input normalization of the pretrained weights.
        self.register_buffer("scale", torch.ones(3, 1, 1))
        self.register_buffer("shift", torch.zeros(3, 1, 1))

    def extra_repr(self) -> str:
        # The feature cache's key includes the repr, and no submodule shows this value.
        return f"output_grid_size={self.output_grid_size}"

    def forward(self, images: Tensor) -> BackboneFeatures:
        """Map `images` [batch, 3, height, width] in [-1, 1] to features with `output_grid_size` regions per side."""
        images = self.preprocess(images * self.scale + self.shift)
        patch_tokens = self.patch_embedding(images).flatten(2).mT
        class_tokens = self.class_token.expand(len(patch_tokens), -1, -1)
        hidden_states = torch.cat([class_tokens, patch_tokens], 1) + self.position_embeddings
        for layer in self.layers:
            hidden_states = layer(hidden_states)
        hidden_states = self.norm(hidden_states)
        regions = _reshape_to_grid(hidden_states[:, 1:])
        if self.output_grid_size < self.patch_grid_size:
            regions = functional.adaptive_avg_pool2d(regions, self.output_grid_size)
        return BackboneFeatures(regions, hidden_states[:, 0])

    def interpolate_position_embeddings(self, position_embeddings: Tensor) -> Tensor:
        """Resize `position_embeddings` [1, 1 + patch, channel] from another image size to this model's."""
        grid = _reshape_to_grid(position_embeddings[:, 1:].float())
        grid = functional.interpolate(grid, self.patch_grid_size, mode="bicubic")
        return torch.cat([position_embeddings[:, :1], grid.flatten(2).mT], 1)


def _reshape_to_grid(patch_tokens: Tensor) -> Tensor:
    """Reshape [batch, patch, channel] to a square [batch, channel, row, column]."""
    grid_size = math.isqrt(patch_tokens.shape[1])
    return patch_tokens.mT.unflatten(2, (grid_size, -1))
