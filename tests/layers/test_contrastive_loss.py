import math

import pytest
import torch

from mltgan.layers.contrastive_loss import compute_contrastive_losses, sample_negatives


def test_pairs_of_one_class_are_not_negatives():
    uniform_logits = torch.zeros(3, 3)
    losses = compute_contrastive_losses(uniform_logits, class_ids=torch.arange(3))
    assert losses.tolist() == pytest.approx([math.log(3)] * 2)

    losses = compute_contrastive_losses(uniform_logits, class_ids=torch.tensor([0, 0, 1]))
    assert losses.tolist() == pytest.approx([(2 * math.log(2) + math.log(3)) / 3] * 2)

    losses = compute_contrastive_losses(torch.randn(3, 3), class_ids=torch.zeros(3))
    assert losses.tolist() == [0, 0]


def test_negatives_are_sampled_from_the_softmax_over_other_classes():
    torch.manual_seed(0)
    logits = torch.tensor([9.0, 9.0, math.log(3), 0.0]).expand(4, 4)
    class_ids = torch.tensor([0, 0, 1, 2])
    trial_count = 1000
    negative_indices = torch.stack([sample_negatives(logits, class_ids)[0] for _ in range(trial_count)])
    first_row_frequencies = negative_indices[:, 0].bincount() / trial_count
    assert first_row_frequencies.tolist() == pytest.approx([0, 0, 0.75, 0.25], abs=0.04)

    _, has_negative = sample_negatives(logits, class_ids=torch.zeros(4))
    assert not has_negative.any()
