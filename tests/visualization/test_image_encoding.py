"""The PNG encoder, against Pillow's decoder."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from mltgan.visualization.image_encoding import ImageArray, encode_png

IMAGE_SHAPES = st.tuples(st.integers(1, 9), st.integers(1, 9), st.just(3))


@given(arrays(np.uint8, IMAGE_SHAPES), st.text(st.characters(codec="utf-8", min_codepoint=1)))
def test_png_decodes_to_its_pixels_and_text(pixels, caption):
    array = ImageArray(pixels, {"caption": caption, "seed": 3})
    content = array.to_png()
    Image.open(io.BytesIO(content)).verify()
    image = Image.open(io.BytesIO(content))
    assert image.info == {"caption": caption, "seed": "3"}
    np.testing.assert_array_equal(np.asarray(image), pixels, strict=True)
    assert encode_png(array.to_pil_image()) == content


def test_grayscale_image_without_metadata_is_encoded_as_rgb():
    image = Image.open(io.BytesIO(encode_png(Image.new("L", (3, 2), 7))))
    assert (image.size, image.info, image.getcolors()) == ((3, 2), {}, [(6, (7, 7, 7))])
