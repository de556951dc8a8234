import torch
from torch.nn import functional

from mltgan.encoder.damsm_loss import compute_word_scores


def test_word_scores_equal_the_formula_for_each_pair():
    torch.manual_seed(0)
    regions = torch.randn(2, 5, 8)
    words = torch.randn(3, 4, 8)
    lengths = [4, 1, 2]
    padding_mask = torch.arange(4) >= torch.tensor(lengths)[:, None]

    scores = compute_word_scores(regions, words, padding_mask)

    for image_index, image_regions in enumerate(regions):
        for caption_index, length in enumerate(lengths):
            caption_words = words[caption_index, :length]
            normalized_similarities = (caption_words @ image_regions.T).softmax(0)
            contexts = (4 * normalized_similarities).softmax(1) @ image_regions
            expected_score = (5 * functional.cosine_similarity(caption_words, contexts)).exp().sum().log()
            torch.testing.assert_close(scores[image_index, caption_index], expected_score)
