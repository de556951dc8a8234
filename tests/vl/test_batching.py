import torch

from mltgan.data.records import Example
from mltgan.vl.batching import index_choices, mask_padded_scores, pad_ids


def test_padding_has_a_minimum_length_of_one():
    assert pad_ids([[], [5, 6]], padding_id=9).tolist() == [[9, 9], [5, 6]]
    padded_empty_rows = pad_ids([[], []], padding_id=9)
    assert padded_empty_rows.tolist() == [[9], [9]]
    assert padded_empty_rows.dtype == torch.long


def test_choices_are_deduplicated_and_their_padding_is_masked():
    examples = [Example("", (), choices=("a", "b", "c")), Example("", (), choices=("c", "d"))]
    choices, choice_indices = index_choices(examples)
    assert choices == ["a", "b", "c", "d"]
    assert choice_indices.tolist() == [[0, 1, 2], [2, 3, 0]]
    assert mask_padded_scores(torch.ones(2, 3), [3, 2]).tolist() == [[1, 1, 1], [1, 1, -torch.inf]]
