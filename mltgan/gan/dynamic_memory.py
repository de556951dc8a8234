"""DM-GAN's dynamic memory (Zhu et al. 2019, section 3)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.encoder.text_encoder import TextEmbeddings


class MemoryOutput(NamedTuple):
    """The result of `DynamicMemory`."""

    features: Tensor  # [batch, positions, channels]
    attention: Tensor  # [batch, positions, tokens]: sums to 1 over the tokens, and is 0 at padding
    gates: Tensor  # [batch, tokens]: each word's write gate in (0, 1), without gradient


class DynamicMemory(nn.Module):
    """A key-value memory with one slot per word, which every spatial position of the image features attends to."""

    def __init__(self, channels: int, text_dim: int) -> None:
        super().__init__()
        self.word_gate = nn.Linear(text_dim, 1, bias=False)  # A in the paper
        self.image_gate = nn.Linear(channels, 1, bias=False)  # B
        self.word_content = nn.Linear(text_dim, 2 * channels)  # M_w
        self.image_content = nn.Linear(channels, 2 * channels)  # M_r
        self.key = nn.Linear(2 * channels, channels)
        self.value = nn.Linear(2 * channels, channels)
        self.response_gate = nn.Linear(2 * channels, 1)

    def forward(self, features: Tensor, text: TextEmbeddings) -> MemoryOutput:
        """Refine `features` [batch, positions, channels] with the words that each position attends to."""
        slots, write_gates = self.write_memory(features, text.words)
        attention = self.address_keys(features, slots, text)
        readout = self.read_values(attention, slots)
        return MemoryOutput(self.compute_response(features, readout), attention, write_gates)

    def write_memory(self, features: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Gated memory writing. Returns the slots [batch, tokens, 2 * channels] and the gates [batch, tokens]."""
        mean_features = features.detach().mean(1, keepdim=True)
        gates = (self.word_gate(words) + self.image_gate(mean_features)).sigmoid()
        slots = gates * self.word_content(words).relu() + (1 - gates) * self.image_content(mean_features).relu()
        return slots, gates.detach()[..., 0]

    def address_keys(self, features: Tensor, slots: Tensor, text: TextEmbeddings) -> Tensor:
        """Key addressing. Returns the attention weights [batch, positions, tokens]."""
        # The logits are [batch, tokens, positions], because a softmax over a short last dimension is not vectorized.
        logits = self.key(slots).relu() @ features.mT
        if text.word_weights is not None:
            logits = logits + text.word_weights.log().to(logits.dtype)[..., None]
        return logits.masked_fill(text.padding_mask[..., None], -torch.inf).softmax(1).mT

    def read_values(self, attention: Tensor, slots: Tensor) -> Tensor:
        """Value reading. Returns the readout [batch, positions, channels]."""
        return attention @ self.value(slots).relu()

    def compute_response(self, features: Tensor, readout: Tensor) -> Tensor:
        """Gated response: interpolate from `features` to `readout`, with one gate per position."""
        # This equals `response_gate(cat([features, readout]))`, and the backward pass stores no concatenation.
        feature_weight, readout_weight = self.response_gate.weight.chunk(2, 1)
        logits = functional.linear(features, feature_weight, self.response_gate.bias)
        gates = (logits + functional.linear(readout, readout_weight)).sigmoid()
        return features.lerp(readout.to(features.dtype), gates.to(features.dtype))
