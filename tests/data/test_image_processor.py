import base64

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxrl import UsageError
from jaxrl.data.image_processor import open_image
from tests.support.data_files import (
    build_dataset,
    encode_image,
    load_builtin_model,
)
from tests.support.helpers import make_random_image

IMAGE = make_random_image(48, 80)


def test_open_image_normalizes_orientation_transparency_and_mode():
    def decode_image(*arguments, **options):
        return np.asarray(open_image(encode_image(*arguments, **options)))

    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation tag: rotate clockwise to display.
    assert (decode_image(IMAGE.rotate(90, expand=True), exif=exif) == IMAGE).all()
    assert (decode_image(Image.new("RGBA", (2, 2), (0, 0, 0, 0))) == 255).all()
    assert (decode_image(Image.new("LA", (2, 2), (0, 128))) == 127).all()
    assert (decode_image(Image.new("P", (2, 2), 0), "GIF", transparency=0) == 255).all()
    assert decode_image(Image.new("L", (2, 2), 90)).tolist() == [[[90] * 3] * 2] * 2
    assert (decode_image(Image.new("I;16", (2, 2), 90 * 257)) == 90).all()
    assert (decode_image(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF") == (255, 0, 0)).all()


def test_open_image_decodes_data_uri_that_ends_with_slash():
    payload = base64.b64encode(encode_image(Image.new("RGB", (4, 4), "white"), "BMP")).decode()
    assert payload.endswith("/")
    assert (np.asarray(open_image(f"data:image/bmp;base64,{payload}")) == 255).all()


def test_changed_image_file_changes_fingerprint_and_fails_checksum():
    rows = [{"prompt": "<image>", "images": ["a.png"]}]
    IMAGE.save("a.png")
    original = build_dataset(rows, model_name="tiny-vl")
    make_random_image(48, 80, seed=1).save("a.png")
    assert (
        build_dataset(rows, model_name="tiny-vl").compute_fingerprint()
        != original.compute_fingerprint()
    )
    [prompt] = original
    with pytest.raises(UsageError, match=r"a\.png has changed"):
        load_builtin_model("tiny-vl").build_image_preprocessor(0).extract_patches(prompt.images[0])


@given(st.integers(2, 300), st.integers(2, 300), st.sampled_from([0, 100, 5000]))
def test_extract_patches_returns_four_patches_per_token(height, width, max_pixels):
    preprocessor = load_builtin_model("tiny-vl").build_image_preprocessor(max_pixels)
    image = preprocessor.inspect_image(make_random_image(height, width))
    assert len(preprocessor.extract_patches(image)) == 4 * image.token_count
