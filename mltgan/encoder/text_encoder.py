"""The base classes of the text encoders, and the default one: AttnGAN's BiLSTM. factory.py selects one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.config.gan_schema import EncoderConfig
from mltgan.data.vocabulary import PADDING_ID, Vocabulary
from mltgan.layers.bilstm import BidirectionalLstm
from mltgan.layers.eca import ChannelAttention


class TextEmbeddings(NamedTuple):
    """The result of `TextEncoder`. `text_dim` is the config key `encoder.width`."""

    words: Tensor  # [batch, tokens, text_dim], 0 at padding
    padding_mask: Tensor  # [batch, tokens], True at padding
    sentence: Tensor  # [batch, text_dim]
    word_weights: Tensor | None = None  # [batch, tokens]: multiplies each word's unnormalized attention weight


def compute_padding_mask(token_ids: Tensor) -> Tensor:
    """Return `TextEmbeddings.padding_mask` for `token_ids` [batch, tokens]. The first position is never masked."""
    positions = torch.arange(token_ids.shape[1], device=token_ids.device)
    return (token_ids == PADDING_ID) & (positions > 0)


class BaseTextEncoder(nn.Module):
    """`forward` maps token ids [batch, tokens], which are right-padded with `PADDING_ID`, to `TextEmbeddings`."""

    def adapt_vocabulary(self, vocabulary: Vocabulary) -> Vocabulary:
        """Return the tokenizer of this encoder's token ids, given the `vocabulary` of the training captions."""
        return vocabulary

    def enable_feature_cache(self) -> None:
        """Cache the outputs of any frozen part on disk. Training calls this."""


class TextEncoder(BaseTextEncoder):
    """Token embeddings, dropout, a sequence encoder, and optional channel attention on the sentence embedding.

    A subclass supplies `build_sequence_encoder`. The module that it returns maps token embeddings [batch, tokens,
    config.embedding_size] and the padding mask to `words` and `sentence`, as in `TextEmbeddings`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: EncoderConfig,
        use_channel_attention: bool,
        build_sequence_encoder: Callable[[], nn.Module],
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(vocabulary), config.embedding_size)
        self.dropout = nn.Dropout(config.dropout)
        self.sequence_encoder = build_sequence_encoder()
        self.channel_attention = ChannelAttention() if use_channel_attention else nn.Identity()
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def forward(self, token_ids: Tensor) -> TextEmbeddings:
        """Encode `token_ids` [batch, tokens], which are right-padded with `PADDING_ID`.

        The first position is never masked, so an empty caption is the constant sequence of one padding token.
        """
        padding_mask = compute_padding_mask(token_ids)
        token_embeddings = self.dropout(self.embedding(token_ids))
        words, sentence = self.sequence_encoder(token_embeddings, padding_mask)
        return TextEmbeddings(words, padding_mask, self.channel_attention(sentence))

    def extend_embeddings(self, vocab_size: int) -> None:
        """Append zero rows to the embedding table, up to `vocab_size`, and freeze the table."""
        new_token_count = vocab_size - len(self.embedding.weight)
        self.embedding = nn.Embedding.from_pretrained(functional.pad(self.embedding.weight, (0, 0, 0, new_token_count)))

    def freeze_existing_embeddings(self, token_count: int) -> None:
        """Train the embeddings of the token ids from `token_count` on, and zero the gradient of the others.

        Call this after moving the module to its device.
        """
        weight = self.embedding.weight.requires_grad_()
        token_ids = torch.arange(len(weight), device=weight.device)
        gradient_mask = (token_ids >= token_count).to(weight.dtype)[:, None]
        weight.register_hook(lambda gradient: gradient * gradient_mask)


class BiLstmTextEncoder(TextEncoder):
    """The text encoder of AttnGAN and DM-GAN (RNN_ENCODER in their code), trained from scratch."""

    def __init__(self, vocabulary: Vocabulary, config: EncoderConfig, use_channel_attention: bool) -> None:
        build_lstm = partial(BidirectionalLstm, config.embedding_size, config.width)
        super().__init__(vocabulary, config, use_channel_attention, build_lstm)
