import pytest
import torch
from torch.nn import functional

from mltgan.config.presets import load_gan_preset
from mltgan.encoder.fusion import Fusion

TEXT_DIM = 16


@pytest.fixture
def fusion():
    torch.manual_seed(0)
    return Fusion(load_gan_preset("tiny", {"encoder.width": TEXT_DIM}).encoder).eval()


def compute_reference_match_loss(fusion, sentence, image_embedding, pairs):
    """`pairs` holds (image index, caption index) tuples, and a pair is positive if the two are equal."""
    image_indices, caption_indices = torch.tensor(pairs).T
    condition = 4 * fusion.pooling(image_embedding[image_indices], sentence[caption_indices])
    labels = (image_indices == caption_indices).float()
    return functional.binary_cross_entropy(fusion.match_head(condition)[:, 0].sigmoid(), labels)


def test_match_loss_is_the_cross_entropy_on_true_pairs_and_hard_negatives(fusion):
    # Each row of the scaled cosines has one negative that exceeds the other by at least 10, so the sampled negatives
    # are the hardest ones: image i with caption i + 1. The transpose gives the same pairs.
    image_embedding = torch.eye(3, TEXT_DIM)
    sentence = image_embedding.roll(1, 0) - image_embedding.roll(2, 0)
    true_pairs = [(0, 0), (1, 1), (2, 2)]
    hard_negatives = [(0, 1), (1, 2), (2, 0)]

    loss = fusion.compute_losses(sentence, image_embedding, torch.arange(3))["fusion_match"]
    pairs = true_pairs + hard_negatives + hard_negatives
    torch.testing.assert_close(loss, compute_reference_match_loss(fusion, sentence, image_embedding, pairs))

    one_class_loss = fusion.compute_losses(sentence, image_embedding, torch.zeros(3))["fusion_match"]
    expected_loss = compute_reference_match_loss(fusion, sentence, image_embedding, true_pairs)
    torch.testing.assert_close(one_class_loss, expected_loss)


def test_sentence_loss_matches_the_text_only_condition_to_the_images(fusion):
    sentence, image_embedding = torch.randn(2, 4, TEXT_DIM)

    loss = fusion.compute_losses(sentence, image_embedding, torch.arange(4))["fusion_sentence"]

    text_only_condition = fusion.pooling(fusion.image_predictor(sentence), sentence)
    logits = 10 * functional.cosine_similarity(image_embedding[:, None], text_only_condition, dim=2)
    expected_loss = -logits.log_softmax(0).diag().mean() - logits.log_softmax(1).diag().mean()
    torch.testing.assert_close(loss, expected_loss)


def test_pull_loss_is_the_cosine_distance_to_the_detached_paired_condition(fusion):
    sentence = torch.randn(4, TEXT_DIM)
    image_embedding = torch.randn(4, TEXT_DIM, requires_grad=True)

    loss = fusion.compute_losses(sentence, image_embedding, torch.arange(4))["fusion_pull"]

    # Both have an L2 norm of 1.
    text_only_condition = fusion.pooling(fusion.image_predictor(sentence), sentence)
    paired_condition = fusion.pooling(image_embedding, sentence)
    torch.testing.assert_close(loss, 1 - (text_only_condition * paired_condition).sum(1).mean())
    loss.backward()
    assert image_embedding.grad is None


@pytest.mark.parametrize("class_ids", [[0, 1, 2, 3], [0, 0, 0, 0]], ids=["distinct_classes", "one_class"])
def test_every_parameter_gets_a_finite_nonzero_gradient(fusion, class_ids):
    sentence, image_embedding = torch.randn(2, 4, TEXT_DIM)
    losses = fusion.compute_losses(sentence, image_embedding, torch.tensor(class_ids))
    sum(losses.values()).backward()
    for name, parameter in fusion.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name
