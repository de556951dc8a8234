"""Optional blocks for the first stage's lowest resolutions, where shape is decided and parameters cost little time."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.config.gan_schema import GeneratorConfig
from mltgan.encoder.text_encoder import TextEmbeddings
from mltgan.gan.blocks import ConvBatchNorm, apply_glu
from mltgan.gan.dynamic_memory import DynamicMemory

MAX_LAYOUT_RESOLUTION = 32
SELF_ATTENTION_RESOLUTION = 16
MIN_MEMORY_RESOLUTION = 16
ATTENTION_HEAD_COUNT = 4
POSITION_EMBEDDING_STD = 0.2
INITIAL_RESPONSE_LOGIT = -3  # A new memory's readout replaces 5% of the features.


class ModulatedResidualBlock(nn.Module):
    """DM-GAN's ResBlock, with a scale and a shift per channel from the conditioned latent (FiLM) before the GLU."""

    def __init__(self, channels: int, latent_dim: int) -> None:
        super().__init__()
        self.conv1 = ConvBatchNorm(channels, 2 * channels)
        self.modulation = nn.Linear(latent_dim, 4 * channels)
        self.conv2 = ConvBatchNorm(channels, channels)

    def forward(self, features: Tensor, conditioned_latent: Tensor) -> Tensor:
        scale, shift = self.modulation(conditioned_latent)[..., None, None].chunk(2, 1)
        return features + self.conv2(apply_glu(self.conv1(features) * (1 + scale) + shift))


class SelfAttentionBlock(nn.Module):
    """Residual multi-head self-attention over `position_count` positions, with learned position embeddings."""

    def __init__(self, channels: int, position_count: int) -> None:
        super().__init__()
        attention_dim = ATTENTION_HEAD_COUNT * max(1, channels // ATTENTION_HEAD_COUNT)
        self.position_embeddings = nn.Parameter(torch.empty(position_count, channels))
        nn.init.normal_(self.position_embeddings, std=POSITION_EMBEDDING_STD)
        self.norm = nn.LayerNorm(channels)
        self.query_key_value = nn.Linear(channels, 3 * attention_dim)
        self.output = nn.Linear(attention_dim, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map [batch, positions, channels] to the same shape."""
        projected = self.query_key_value(self.norm(tokens + self.position_embeddings))
        query, key, value = projected.unflatten(2, (3, ATTENTION_HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return tokens + self.output(attended.transpose(1, 2).flatten(2))


class LayoutBlock(nn.Module):
    """Follows an upsampling block: self-attention at 16 pixels, a dynamic memory from 16, and a modulated ResBlock."""

    def __init__(self, config: GeneratorConfig, text_dim: int, channels: int, resolution: int) -> None:
        super().__init__()
        has_attention = resolution == SELF_ATTENTION_RESOLUTION
        self.self_attention = SelfAttentionBlock(channels, resolution**2) if has_attention else None
        self.memory = DynamicMemory(channels, text_dim) if resolution >= MIN_MEMORY_RESOLUTION else None
        self.residual_block = ModulatedResidualBlock(channels, config.condition_dim + config.latent_dim)

    def forward(self, features: Tensor, conditioned_latent: Tensor, text: TextEmbeddings) -> Tensor:
        """Map `features` [batch, channels, resolution, resolution] to the same shape."""
        features_nhwc = features.permute(0, 2, 3, 1)
        tokens = features_nhwc.flatten(1, 2)
        if self.self_attention is not None:
            tokens = self.self_attention(tokens)
        if self.memory is not None:
            tokens = self.memory(tokens, text).features
        return self.residual_block(tokens.reshape(features_nhwc.shape).permute(0, 3, 1, 2), conditioned_latent)

    @torch.no_grad()
    def initialize_near_identity(self) -> None:
        """Call this after `initialize_weights`. The block can then be added to a trained generator."""
        self.residual_block.modulation.weight.zero_()
        self.residual_block.conv2.get_parameter("norm.weight").zero_()
        if self.self_attention is not None:
            self.self_attention.output.weight.zero_()
        if self.memory is not None:
            self.memory.key.weight.mul_(0.25)
            self.memory.response_gate.weight.zero_()
            self.memory.response_gate.bias.fill_(INITIAL_RESPONSE_LOGIT)
