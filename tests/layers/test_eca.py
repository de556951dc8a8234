import torch

from mltgan.layers.eca import ChannelAttention


def test_channel_attention_gates_each_channel_by_the_adjacent_channel_means():
    layer = ChannelAttention()
    layer.conv.weight.data = torch.tensor([[[1.0, 0.0, -1.0]]])
    features = torch.tensor([[[0.0, 1.0, 2.0], [2.0, 3.0, 6.0]]])  # The channel means are 1, 2 and 4.
    expected_gates = torch.tensor([-2.0, -3.0, 2.0]).sigmoid()
    torch.testing.assert_close(layer(features), features * expected_gates)

    vectors = features[0]
    torch.testing.assert_close(layer(vectors), layer(vectors[:, None])[:, 0])
