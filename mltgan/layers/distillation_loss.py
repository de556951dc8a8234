"""The losses of momentum distillation (ALBEF, Li et al. 2021, section 3.3)."""

from torch import Tensor
from torch.nn import functional


def compute_soft_target_losses(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the cross-entropy [row] of `logits` against the softmax of `teacher_logits`, both [row, class]."""
    soft_targets = teacher_logits.detach().float().softmax(1)
    return functional.cross_entropy(logits, soft_targets, reduction="none")


def compute_distilled_losses(
    logits: Tensor, labels: Tensor, teacher_logits: Tensor | None, distillation_weight: float
) -> Tensor:
    """Return (1 - w) CE(logits, labels) + w CE(logits, softmax(teacher_logits)) for each row, in float32.

    The paper's KL divergence differs from the second cross-entropy by a constant.

    Args:
        logits: [row, class].
        labels: Class indices [row] or probabilities [row, class].
        teacher_logits: The momentum teacher's logits [row, class]. None disables distillation.
        distillation_weight: w, in [0, 1).
    """
    logits = logits.float()
    label_losses = functional.cross_entropy(logits, labels, reduction="none")
    if teacher_logits is None:
        return label_losses
    return label_losses.lerp(compute_soft_target_losses(logits, teacher_logits), distillation_weight)
