"""AttnGAN's DAMSM image-text matching loss (Xu et al. 2018, equations 7 to 14).

The losses take this rank's slice of the batch, and all-gather it so that the whole global batch supplies negatives.
Each returns two cross-entropies: image-to-text, then text-to-image. Examples with equal `class_ids` [batch] are not
each other's negatives.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mltgan.layers.contrastive_loss import compute_contrastive_losses, compute_cosine_similarities
from mltgan.runtime.distributed import all_gather_with_grad

# The paper's inverse temperatures.
GAMMA_1 = 4  # Of each word's attention over the regions.
GAMMA_2 = 5  # Of the log-sum-exp over a caption's words.
GAMMA_3 = 10  # Of the softmax over the batch.


def compute_word_scores(regions: Tensor, words: Tensor, padding_mask: Tensor) -> Tensor:
    """Return the word-level matching scores [images, captions] of every pair. This runs no collective.

    Args:
        regions: [images, regions, text_dim].
        words: [captions, tokens, text_dim].
        padding_mask: [captions, tokens], True at padding.
    """
    # Subscripts: i image, c caption, w word, r region, d channel.
    similarities = torch.einsum("cwd,ird->icwr", words, regions)
    normalized_similarities = similarities.masked_fill(padding_mask[..., None], -torch.inf).softmax(2)
    region_attention = (GAMMA_1 * normalized_similarities).softmax(3)
    contexts = torch.einsum("icwr,ird->icwd", region_attention, regions).float()
    cosines = (contexts * functional.normalize(words, dim=2)).sum(3) / contexts.norm(dim=3).clamp(min=1e-8)
    return (GAMMA_2 * cosines).masked_fill(padding_mask, -torch.inf).logsumexp(2)


def compute_word_losses(regions: Tensor, words: Tensor, padding_mask: Tensor, class_ids: Tensor) -> Tensor:
    """Return the two word-level losses [2]. The shapes are those of `compute_word_scores`.

    Collective: all-gathers the words and the scores, so every rank must call it.
    """
    global_words = all_gather_with_grad(words)
    global_padding_mask = all_gather_with_grad(padding_mask)
    local_scores = compute_word_scores(regions, global_words, global_padding_mask)
    logits = GAMMA_3 * all_gather_with_grad(local_scores)
    return compute_contrastive_losses(logits, all_gather_with_grad(class_ids))


def compute_sentence_logits(image_embedding: Tensor, sentence: Tensor) -> Tensor:
    """Return the logits [global batch images, global batch captions]. Both arguments are [batch, text_dim].

    Collective: all-gathers both arguments, so every rank must call it.
    """
    global_image_embedding = all_gather_with_grad(image_embedding)
    global_sentence = all_gather_with_grad(sentence)
    return GAMMA_3 * compute_cosine_similarities(global_image_embedding, global_sentence)


def compute_sentence_losses(image_embedding: Tensor, sentence: Tensor, class_ids: Tensor) -> Tensor:
    """Return the two sentence-level losses [2] of `image_embedding` and `sentence`, both [batch, text_dim].

    Collective: all-gathers its three arguments, so every rank must call it.
    """
    logits = compute_sentence_logits(image_embedding, sentence)
    return compute_contrastive_losses(logits, all_gather_with_grad(class_ids))
