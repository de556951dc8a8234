"""In-batch contrastive loss (InfoNCE) and negative sampling.

Two examples with equal `class_ids` [batch] are never each other's negatives. An example with an id below 0 has no
caption: it has no negatives and is no negative, so its loss is 0. No function here runs a collective.
"""

import torch
from torch import Tensor
from torch.nn import functional


def compute_cosine_similarities(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the cosine similarities [m, n] between `rows` [m, dim] and `columns` [n, dim]."""
    return functional.normalize(rows, dim=1) @ functional.normalize(columns, dim=1).T


def compute_negative_mask(class_ids: Tensor) -> Tensor:
    """Return a mask [batch, batch] that is True where two examples are each other's negatives."""
    has_caption = class_ids >= 0
    return (class_ids[:, None] != class_ids) & has_caption[:, None] & has_caption


def compute_contrastive_losses(logits: Tensor, class_ids: Tensor) -> Tensor:
    """Return two cross-entropies [2] of `logits` [batch, batch], whose diagonal holds the positive pairs.

    The first takes the softmax over each row, and the second over each column.
    """
    targets = torch.arange(len(class_ids), device=class_ids.device)
    is_off_diagonal = targets[:, None] != targets
    logits = logits.masked_fill(~compute_negative_mask(class_ids) & is_off_diagonal, -torch.inf)
    row_loss = functional.cross_entropy(logits, targets)
    column_loss = functional.cross_entropy(logits.T, targets)
    return torch.stack([row_loss, column_loss])


def compute_multi_positive_loss(scores: Tensor, is_positive: Tensor) -> Tensor:
    """Return the mean negative log of the total softmax probability of each row's positive candidates.

    Both arguments are [batch, candidate]. Rows with no positive are excluded.
    """
    has_positive = is_positive.any(1)
    # A row without a positive stays unmasked, because a row of -inf has a NaN gradient.
    positive_scores = scores.masked_fill(~is_positive & has_positive[:, None], -torch.inf)
    positive_logsumexp = positive_scores.logsumexp(1)
    return compute_masked_mean(scores.logsumexp(1) - positive_logsumexp, has_positive)


@torch.no_grad()
def sample_negatives(logits: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Sample one column of another class for each row of `logits` [batch, batch], from the row's softmax.

    Returns the column indices [batch], and a mask [batch] that is False where a row has no negative.
    """
    is_negative = compute_negative_mask(class_ids)
    # The Gumbel-max trick, because torch.multinomial raises on a row without a negative.
    perturbed_logits = logits - torch.empty_like(logits).exponential_().log()
    negative_indices = perturbed_logits.masked_fill(~is_negative, -torch.inf).argmax(1)
    return negative_indices, is_negative.any(1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is True, or 0 if it is False everywhere."""
    # A product, because indexing by the mask would synchronize with the device.
    return (values * mask).sum() / mask.sum().clamp(min=1)
