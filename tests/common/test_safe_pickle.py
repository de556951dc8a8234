"""Loading pickles without executing code."""

import pickle

import numpy as np
import pytest
from support import MaliciousPickle, write_file, write_pickle

from mltgan import UserError
from mltgan.common.safe_pickle import load_pickle


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_numpy_values_load_as_builtin_types(protocol):
    path = write_file("labels.pickle", pickle.dumps([np.int64(200), np.arange(3), "é"], protocol))
    assert load_pickle(path) == [200, [0, 1, 2], "é"]


@pytest.mark.parametrize(("split", "image_count", "class_count"), [("train", 8855, 150), ("test", 2933, 50)])
def test_python_2_pickles_load(test_data_directory, split, image_count, class_count):
    directory = test_data_directory / "data/cub-split-pickles" / split
    labels = load_pickle(directory / "class_info.pickle")
    assert len(load_pickle(directory / "filenames.pickle")) == image_count
    assert len(labels) == image_count
    assert len(set(labels)) == class_count


def test_pickle_that_calls_a_function_is_rejected():
    with pytest.raises(UserError, match="would call"):
        load_pickle(write_pickle("malicious.pickle", [MaliciousPickle()]))
    assert not MaliciousPickle.marker_file.exists()
