import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from mltgan.layers.bilstm import BidirectionalLstm

MAX_LENGTH = 6


@given(st.lists(st.integers(1, MAX_LENGTH), min_size=1, max_size=4))
def test_bilstm_equals_torch_lstm_on_packed_sequences(lengths):
    torch.manual_seed(0)
    lstm = BidirectionalLstm(3, 8)
    reference_lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
    backward_state_dict = {f"{key}_reverse": tensor for key, tensor in lstm.backward_lstm.state_dict().items()}
    reference_lstm.load_state_dict(lstm.forward_lstm.state_dict() | backward_state_dict)
    inputs = torch.randn(len(lengths), MAX_LENGTH, 3)
    padding_mask = torch.arange(MAX_LENGTH) >= torch.tensor(lengths)[:, None]

    outputs, final_outputs = lstm(inputs, padding_mask)

    packed_inputs = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
    packed_outputs, (final_hidden_states, _) = reference_lstm(packed_inputs)
    expected_outputs, _ = pad_packed_sequence(packed_outputs, batch_first=True, total_length=MAX_LENGTH)
    torch.testing.assert_close(outputs, expected_outputs)
    torch.testing.assert_close(final_outputs, torch.cat(list(final_hidden_states), 1))
