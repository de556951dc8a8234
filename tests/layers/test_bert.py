import torch
from hypothesis import given
from hypothesis import strategies as st

from mltgan.config.vl_schema import TransformerConfig
from mltgan.layers.bert import BertEncoder

VOCAB_SIZE = 9
MAX_TOKENS = 20
CONFIG = TransformerConfig(
    hidden_size=16, num_attention_heads=2, intermediate_size=32, layer_norm_eps=1e-6, max_position_embeddings=MAX_TOKENS
)


@given(st.lists(st.integers(1, MAX_TOKENS), min_size=1, max_size=9))
def test_sequence_packing_changes_no_output_and_no_gradient(lengths):
    torch.manual_seed(0)
    encoder = BertEncoder(VOCAB_SIZE, CONFIG, layer_count=2).eval()
    attention_mask = torch.arange(MAX_TOKENS) < torch.tensor(lengths)[:, None]
    token_ids = torch.randint(VOCAB_SIZE, attention_mask.shape)
    output_gradient = torch.randn(sum(lengths), CONFIG.hidden_size)

    packed = encoder(token_ids, attention_mask)[attention_mask]
    embeddings = encoder.embeddings.word_embeddings(token_ids)
    padded = encoder.encode_embeddings(embeddings, attention_mask)[attention_mask]
    torch.testing.assert_close(packed, padded)

    parameters = list(encoder.parameters())
    packed_gradients = torch.autograd.grad(packed, parameters, output_gradient)
    padded_gradients = torch.autograd.grad(padded, parameters, output_gradient)
    torch.testing.assert_close(packed_gradients, padded_gradients, atol=1e-4, rtol=1e-4)
