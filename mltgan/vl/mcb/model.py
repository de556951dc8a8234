"""What all MCB models share: a frozen ResNet, an LSTM text encoder, and the multimodal pooling that fuses them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.resnet import DeepResNet
from mltgan.config.vl_schema import McbConfig
from mltgan.data.vocabulary import PADDING_ID, Vocabulary
from mltgan.layers.bilinear_pooling import (
    POOLING_DROPOUT,
    CompactBilinearPooling,
    ConcatenationPooling,
    ElementwisePooling,
    FactorizedBilinearPooling,
    Pooling,
)
from mltgan.vl.base import McbModelConfig, VisionLanguageModel
from mltgan.vl.batching import DeviceBatch, pad_ids

MFB_FACTOR = 5
LSTM_INIT_RANGE = 0.08


def build_pooling(config: McbConfig, input_dims: tuple[int, int]) -> Pooling:
    """Return the pooling layer that `config.pooling` names."""
    lr_multiplier = config.projection_lr_multiplier
    match config.pooling:
        case "sum":
            return ElementwisePooling(input_dims, torch.add, lr_multiplier)
        case "product":
            return ElementwisePooling(input_dims, torch.mul, lr_multiplier)
        case "concatenation":
            return ConcatenationPooling(input_dims)
        case "mcb":
            return CompactBilinearPooling(input_dims, config.sketch_size, config.sketch_signed_sqrt)
        case "mfb":
            return FactorizedBilinearPooling(
                input_dims, config.mfb_output_dim, MFB_FACTOR, lr_multiplier, config.mfb_signed_sqrt
            )


class InputNorm(nn.Module):
    """Scales [..., channel] to unit RMS, in float32. With `standardize`, BatchNorm without parameters precedes that."""

    def __init__(self, channel_count: int, standardize: bool) -> None:
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(channel_count, affine=False) if standardize else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        standardized = self.batch_norm(inputs.float().flatten(0, -2)).view_as(inputs)
        return functional.rms_norm(standardized, inputs.shape[-1:])


class MultimodalPooling(nn.Module):
    """Normalizes two inputs, pools them to [..., output_dim] with L2 norm `pooling_output_scale`, applies dropout."""

    def __init__(self, config: McbConfig, input_dims: tuple[int, int]) -> None:
        super().__init__()
        # A normalized bilinear product is invariant to the inputs' scales, but the larger input would dominate a sum.
        self.first_norm = InputNorm(input_dims[0], config.standardize_inputs)
        self.second_norm = InputNorm(input_dims[1], config.standardize_inputs)
        self.pool = build_pooling(config, input_dims)
        self.output_dim = self.pool.output_dim
        self.output_scale = config.pooling_output_scale
        has_internal_dropout = isinstance(self.pool, FactorizedBilinearPooling)
        self.dropout = nn.Identity() if has_internal_dropout else nn.Dropout(POOLING_DROPOUT)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.dropout(self.output_scale * self.pool(self.first_norm(first), self.second_norm(second)))


class StackedLstm(nn.Module):
    """Two LSTM layers. They are separate modules, because `num_layers=2` returns only the second layer's outputs."""

    def __init__(self, config: McbConfig) -> None:
        super().__init__()
        self.output_dim = 2 * config.lstm_size
        input_dims = (config.embedding_size, config.lstm_size)
        self.layers = nn.ModuleList(nn.LSTM(input_dim, config.lstm_size, batch_first=True) for input_dim in input_dims)
        self.dropout = nn.Dropout(config.dropout)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -LSTM_INIT_RANGE, LSTM_INIT_RANGE)

    def forward(self, embeddings: Tensor, last_indices: Tensor) -> Tensor:
        """Map `embeddings` [batch, position, channel] to both layers' outputs at `last_indices`, concatenated."""
        hidden_states = embeddings
        last_states = []
        with torch.autocast(embeddings.device.type, enabled=False):
            for layer in self.layers:
                outputs, _ = layer(hidden_states)
                hidden_states = self.dropout(outputs)
                last_states.append(hidden_states.take_along_dim(last_indices[:, None, None], 1)[:, 0])
        return torch.cat(last_states, 1)


def build_mlp(input_dim: int, hidden_size: int, output_dim: int) -> nn.Module:
    """Return an MLP with one hidden ReLU layer."""
    return nn.Sequential(nn.Linear(input_dim, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_dim))


class McbModel(VisionLanguageModel):
    """MCB's image and text encoders. Subclasses add a task's pooling layers, head and loss."""

    config: McbModelConfig
    has_frozen_vision = True

    def __init__(self, config: McbModelConfig) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = Vocabulary(config.vocabulary, config.split_underscores)
        self.vision = DeepResNet(config.image_size, None, config.architecture)
        self.embedding = nn.Embedding(len(self.vocabulary), config.mcb.embedding_size)
        self.lstm = StackedLstm(config.mcb)
        nn.init.uniform_(self.embedding.weight, -config.mcb.embedding_init_range, config.mcb.embedding_init_range)

    def count_tokens(self, text: str) -> int:
        return len(self.vocabulary.encode(text))

    def encode_images(self, batch: DeviceBatch) -> Tensor:
        """Return the feature map [batch, row, column, channel] of each example's image."""
        feature_maps = batch.extract_features(self.vision).regions.permute(0, 2, 3, 1)
        return feature_maps[batch.image_indices[0]]

    def encode_texts(self, texts: Sequence[str], lstm: StackedLstm) -> Tensor:
        """Return the features [text, lstm.output_dim] of `texts`. Out-of-vocabulary words are skipped."""
        rows = [self.vocabulary.encode(text)[: self.config.max_tokens] for text in texts]
        token_ids = pad_ids(rows, PADDING_ID).to(self.device)
        lengths = (token_ids != PADDING_ID).sum(1)
        last_indices = (lengths - 1).clamp(min=0)
        return lstm(self.embedding(token_ids).tanh(), last_indices)
