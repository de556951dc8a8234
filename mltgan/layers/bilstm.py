"""A bidirectional LSTM over right-padded sequences."""

import torch
from torch import Tensor, nn


def _gather_positions(sequences: Tensor, positions: Tensor) -> Tensor:
    """Select `positions` [batch, count, 1] from `sequences` [batch, length, dim]."""
    # take_along_dim would make the batch size and the length static in an exported graph.
    return sequences.gather(1, positions.expand(-1, -1, sequences.shape[2]))


class BidirectionalLstm(nn.Module):
    """A one-layer BiLSTM that ignores padding. `output_dim` counts both directions.

    It equals `nn.LSTM(bidirectional=True)` on packed sequences. The backward direction runs over a copy in which the
    unpadded positions are reversed. Unlike packing, that keeps shapes static and never copies the lengths to the CPU.
    """

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.forward_lstm = nn.LSTM(input_dim, output_dim // 2, batch_first=True)
        self.backward_lstm = nn.LSTM(input_dim, output_dim // 2, batch_first=True)

    def forward(self, inputs: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Encode `inputs` [batch, length, input_dim]. `padding_mask` [batch, length] is True at padding.

        Returns the outputs [batch, length, output_dim], which are 0 at padding, and the concatenated final outputs of
        the two directions [batch, output_dim].
        """
        last_position = (~padding_mask).sum(1)[:, None, None] - 1
        positions = torch.arange(inputs.shape[1], device=inputs.device)[:, None]
        reversed_positions = (last_position - positions).clamp(min=0)

        forward_outputs, _ = self.forward_lstm(inputs)
        reversed_outputs, _ = self.backward_lstm(_gather_positions(inputs, reversed_positions))
        backward_outputs = _gather_positions(reversed_outputs, reversed_positions)

        outputs = torch.cat([forward_outputs, backward_outputs], 2).masked_fill(padding_mask[..., None], 0)
        final_forward_output = _gather_positions(forward_outputs, last_position)[:, 0]
        final_backward_output = backward_outputs[:, 0]
        return outputs, torch.cat([final_forward_output, final_backward_output], 1)
