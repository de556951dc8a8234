"""Grad-CAM (Selvaraju et al. 2017) on cross-attention, with which ALBEF localizes a text in an image."""

import torch
from torch import Tensor


def compute_grad_cam(attention: Tensor, gradient: Tensor, attention_mask: Tensor) -> Tensor:
    """Return [batch, patch]: the attention times its positive gradient, averaged over heads and text tokens.

    Args:
        attention: Cross-attention weights [batch, head, query, 1 + patch]. The first key is the image's class token.
        gradient: The gradient of the target score with respect to `attention`.
        attention_mask: [batch, position], True at text tokens. The queries are its first positions.
    """
    token_maps = (attention.detach().float() * gradient.clamp(min=0)).mean(1)[..., 1:]
    query_count = token_maps.shape[1]
    token_maps = token_maps * attention_mask[:, :query_count, None]
    return token_maps.sum(1) / attention_mask.sum(1, keepdim=True)


def compute_grad_cam_heatmap(
    target_scores: Tensor, attention_weights: list[Tensor], attention_mask: Tensor, grid_size: int
) -> Tensor:
    """Return the Grad-CAM heatmap [batch, image, grid_size, grid_size] of `target_scores` [batch].

    `attention_weights` has one tensor per image, from the forward pass that computed the scores.
    """
    gradients = torch.autograd.grad(target_scores.sum(), attention_weights)
    patch_maps = []
    for attention, gradient in zip(attention_weights, gradients, strict=True):
        patch_maps.append(compute_grad_cam(attention, gradient, attention_mask))
    return torch.stack(patch_maps, 1).unflatten(2, (grid_size, -1))
