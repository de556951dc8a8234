"""Bounding-box geometry for phrase grounding: intersection over union (IoU), and the coverage of a grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mltgan.data.records import BoundingBox, Example
from mltgan.vl.batching import pad_rows

MIN_IOU = 0.5


def compute_iou(first: BoundingBox, second: BoundingBox) -> float:
    """Return the intersection over union of two boxes, in [0, 1]."""
    # torchvision's box_iou works on tensors and takes seconds to import. This is called on one pair at a time.
    overlap_width = min(first.left + first.width, second.left + second.width) - max(first.left, second.left)
    overlap_height = min(first.top + first.height, second.top + second.height) - max(first.top, second.top)
    intersection = max(0, overlap_width) * max(0, overlap_height)
    if not intersection:
        return 0.0
    union = first.width * first.height + second.width * second.height - intersection
    return intersection / union


def matches_target(box: BoundingBox, example: Example) -> bool:
    """Return whether `box` has an IoU of at least `MIN_IOU` with any target of `example`."""
    return any(compute_iou(box, target) >= MIN_IOU for target in example.targets)


def compute_grid_coverage(examples: Sequence[Example], grid_size: int) -> tuple[Tensor, Tensor]:
    """Return the fraction of each row and of each column of a square grid that each candidate box covers.

    The grid spans the image. Both results are [batch, candidate, grid_size], with zeros for padding candidates.
    """
    candidates = [torch.tensor(example.candidates, dtype=torch.float32).view(-1, 4) for example in examples]
    box_origins, box_sizes = pad_rows(candidates)[..., None].split(2, 2)  # Each [batch, candidate, x or y, 1].
    image_sizes = torch.tensor([example.image_size for example in examples])
    cells_per_pixel = grid_size / image_sizes[:, None, :, None]
    box_starts = cells_per_pixel * box_origins
    box_ends = box_starts + cells_per_pixel * box_sizes
    cell_starts = torch.arange(grid_size)
    coverage = (box_ends.minimum(cell_starts + 1) - box_starts.maximum(cell_starts)).clamp(min=0)
    column_coverage, row_coverage = coverage.unbind(2)
    return row_coverage, column_coverage
