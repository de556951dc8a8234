"""A trained ALBEF as the GAN's encoder (`pretrain-encoder --albef`): its ViT and its text layers, both frozen.

ALBEF's fusion layers attend to image patches, which do not exist in sampling. The condition therefore still comes
from the bilinear pooling in fusion.py.
"""

from functools import partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from mltgan.backbones.vit import VisionTransformer
from mltgan.config.fields import BaseConfig, LayerCount
from mltgan.config.gan_schema import EncoderConfig
from mltgan.config.vl_schema import TransformerConfig
from mltgan.data.vocabulary import Vocabulary
from mltgan.encoder.text_encoder import TextEncoder
from mltgan.layers.bert import BertEncoder
from mltgan.runtime.meta_device import use_meta_device

if TYPE_CHECKING:
    from mltgan.vl.albef.retrieval import AlbefForRetrieval

# The alias is evaluated lazily, so loading a GAN does not import the `vl` package.
type PretrainedAlbef = AlbefForRetrieval


class AlbefEncoderConfig(BaseConfig):
    """The architecture of the ALBEF layers that an encoder contains. It is stored in encoder and model files."""

    vision: TransformerConfig
    vision_layers: LayerCount
    pooled_grid_size: int
    text: TransformerConfig
    text_layers: LayerCount
    sha256: str  # Of the ALBEF model file that the weights came from.

    @classmethod
    def from_albef(cls, model: PretrainedAlbef, checksum: str) -> Self:
        """Describe `model`, whose file has the SHA-256 `checksum`."""
        return cls(
            vision=model.config.vision,
            vision_layers=model.config.albef.vision_layers,
            pooled_grid_size=model.config.albef.pooled_grid_size,
            text=model.config.text,
            text_layers=model.config.albef.text_layers,
            sha256=checksum,
        )


def build_albef_backbone(
    image_size: int, albef_config: AlbefEncoderConfig, state_dict: dict[str, Tensor]
) -> VisionTransformer:
    """Build ALBEF's ViT from `state_dict`, frozen and in eval mode."""
    with use_meta_device():
        backbone = VisionTransformer(
            image_size, albef_config.vision, albef_config.vision_layers, albef_config.pooled_grid_size
        )
    backbone.load_state_dict(state_dict, assign=True)
    return backbone.eval().requires_grad_(False)


class BertSequenceEncoder(nn.Module):
    """ALBEF's frozen text layers, followed by trainable projections. It has the interface of `BidirectionalLstm`."""

    def __init__(self, albef_config: AlbefEncoderConfig, text_dim: int) -> None:
        super().__init__()
        # BERT's embedding table holds only [CLS]. The other embeddings are the input of `forward`.
        self.bert = BertEncoder(1, albef_config.text, albef_config.text_layers).requires_grad_(False)
        self.word_projection = nn.Linear(albef_config.text.hidden_size, text_dim)
        self.sentence_projection = nn.Linear(albef_config.text.hidden_size, text_dim)

    def forward(self, token_embeddings: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Map [batch, tokens, hidden_size] to words [batch, tokens, text_dim] and the sentence [batch, text_dim]."""
        cls_embedding = self.bert.embeddings.word_embeddings.weight.expand_as(token_embeddings[:, :1])
        attention_mask = torch.cat([torch.ones_like(padding_mask[:, :1]), ~padding_mask], 1)
        hidden_states = self.bert.encode_embeddings(torch.cat([cls_embedding, token_embeddings], 1), attention_mask)
        # tanh gives the range of an LSTM's outputs, (-1, 1), for which the DAMSM loss's gammas were tuned.
        words = self.word_projection(hidden_states[:, 1:]).tanh().masked_fill(padding_mask[..., None], 0)
        sentence = self.sentence_projection(hidden_states[:, 0]).tanh()
        return words, sentence


class AlbefTextEncoder(TextEncoder):
    """A text encoder on ALBEF's frozen embeddings and text layers. Its tokens are whole words, as for the BiLSTM."""

    sequence_encoder: BertSequenceEncoder

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: EncoderConfig,
        albef_config: AlbefEncoderConfig,
        use_channel_attention: bool,
    ) -> None:
        build_bert = partial(BertSequenceEncoder, albef_config, config.width)
        super().__init__(vocabulary, config, use_channel_attention, build_bert)
        self.embedding.requires_grad_(False)


@torch.no_grad()
def load_albef_text_weights(text_encoder: nn.Module, model: PretrainedAlbef, vocabulary: Vocabulary) -> None:
    """Copy the text layers of `model`, and set each word's embedding to the mean of its WordPiece embeddings."""
    if not isinstance(text_encoder, AlbefTextEncoder):
        raise TypeError(
            f"Expected an AlbefTextEncoder, got {type(text_encoder).__name__}. Pass albef_config to Encoder."
        )
    tokenizer = model.tokenizer
    wordpiece_embeddings = model.text.embeddings.word_embeddings.weight
    state_dict = model.text.state_dict()
    state_dict["embeddings.word_embeddings.weight"] = wordpiece_embeddings[[tokenizer.cls_token_id]]
    text_encoder.sequence_encoder.bert.load_state_dict(state_dict)

    word_embeddings = [wordpiece_embeddings[tokenizer.pad_token_id]]
    for word in vocabulary.words:
        wordpiece_ids = tokenizer.encode(word) or [tokenizer.pad_token_id]
        word_embeddings.append(wordpiece_embeddings[wordpiece_ids].mean(0))
    text_encoder.embedding.weight.copy_(torch.stack(word_embeddings))
