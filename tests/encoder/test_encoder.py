import pytest
import torch

from mltgan.backbones.base import BackboneFeatures
from mltgan.config.presets import load_gan_preset
from mltgan.data.vocabulary import PADDING_ID, Vocabulary
from mltgan.encoder.encoder import Encoder


@pytest.mark.parametrize(
    ("variant", "has_channel_attention", "has_fusion"),
    [("dm-gan", False, False), ("tdm-gan", True, False), ("mdm-gan", False, True), ("mlt-gan", True, True)],
)
def test_variant_selects_channel_attention_and_fusion(variant, has_channel_attention, has_fusion):
    torch.manual_seed(0)
    encoder = Encoder(Vocabulary(["a", "red", "bird"]), load_gan_preset("tiny").encoder, variant).eval()
    token_ids = torch.tensor([[1, 2, 3], [3, PADDING_ID, PADDING_ID]])

    text = encoder.text(token_ids)
    lstm_words, lstm_sentence = encoder.text.sequence_encoder(encoder.text.embedding(token_ids), text.padding_mask)
    assert torch.equal(text.padding_mask, token_ids == PADDING_ID)
    assert torch.equal(text.words, lstm_words)
    assert torch.equal(text.sentence, lstm_sentence) != has_channel_attention

    features = BackboneFeatures(torch.randn(2, 256, 2, 2), torch.randn(2, 512))
    projected_features = encoder.image.global_projection(features.pooled)
    assert torch.equal(encoder.image(features).pooled, projected_features) != has_channel_attention

    condition = encoder.compute_condition(text.sentence)
    if has_fusion:
        assert condition.norm(dim=1).tolist() == pytest.approx([4, 4])
    else:
        assert condition is text.sentence
