"""Sequence packing. About half of a text batch is padding, and only attention needs the padded layout."""

import math

from torch import Tensor

# oneDNN builds and caches a kernel for each shape, so packed lengths are rounded up to a multiple of this.
PACKED_LENGTH_MULTIPLE = 32


class SequenceLayout:
    """The padded layout, [batch, position, channel], for which packing and unpacking are the identity."""

    def pack(self, hidden_states: Tensor) -> Tensor:
        """Convert `hidden_states` [batch, position, channel] to this layout."""
        return hidden_states

    def unpack(self, hidden_states: Tensor) -> Tensor:
        """Convert `hidden_states` from this layout to [batch, position, channel]."""
        return hidden_states


class PackedLayout(SequenceLayout):
    """The layout [token, channel] of the positions where `attention_mask` [batch, position] is True.

    After unpacking, the padding positions hold unspecified values.
    """

    def __init__(self, attention_mask: Tensor) -> None:
        self.padded_shape = attention_mask.shape
        token_count = int(attention_mask.sum())
        packed_length = PACKED_LENGTH_MULTIPLE * math.ceil(token_count / PACKED_LENGTH_MULTIPLE)
        self.indices = attention_mask.flatten().argsort(descending=True, stable=True)[:packed_length]

    def pack(self, hidden_states: Tensor) -> Tensor:
        return hidden_states.flatten(0, 1).index_select(0, self.indices)

    def unpack(self, hidden_states: Tensor) -> Tensor:
        padded = hidden_states.new_zeros(self.padded_shape.numel(), hidden_states.shape[1])
        return padded.index_copy_(0, self.indices, hidden_states).unflatten(0, self.padded_shape)


PADDED_LAYOUT = SequenceLayout()


def select_layout(attention_mask: Tensor) -> SequenceLayout:
    """Return the packed layout on a CPU. On a GPU, counting the tokens would synchronize with the device."""
    if attention_mask.is_cpu:
        return PackedLayout(attention_mask)
    return PADDED_LAYOUT
