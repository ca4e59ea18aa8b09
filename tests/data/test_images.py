import base64
import json
import struct
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

from jaxrl import UsageError
from tests.support.data_files import (
    SYSTEM,
    USER,
    build_dataset,
    encode_image,
)
from tests.support.helpers import make_random_image

IMAGE = make_random_image(48, 80)
START_ID, IMAGE_ID, END_ID = 258, 259, 260


def load_prompts(source, model_name="tiny-vl", **data_settings):
    prompts = build_dataset(source, model_name=model_name, **data_settings)
    return [(prompt.tokens.tolist(), prompt.images) for prompt in prompts]


def build_row_with_part(part):
    return {"prompt": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]}


def test_find_images_gives_same_prompt_for_every_source_type():
    Path("data/images").mkdir(parents=True)
    Path("data/images/a b.png").write_bytes(png := encode_image(IMAGE))
    uri, path = f"data:image/png;base64,{base64.b64encode(png).decode()}", "images/a b.png"
    row = {"prompt": "<image>What?"}
    [expected] = load_prompts([row | {"images": [IMAGE]}])
    assert [(p.height, p.width) for p in expected[1]] == [(3, 5)]

    python_rows = [
        *(row | {"images": [source]} for source in (png, uri, Path("data", path), {"bytes": png})),
        row | {"images": IMAGE},
        build_row_with_part({"type": "image"}) | {"images": [png]},
        build_row_with_part({"type": "image", "image": IMAGE}),
        build_row_with_part({"type": "image_url", "image_url": {"url": uri}}),
    ]
    assert load_prompts(python_rows) == [expected] * len(python_rows)

    Path("data/a.jsonl").write_text(
        json.dumps(build_row_with_part({"type": "image", "image": path}))
    )
    Path("data/b.csv").write_text(f"Question;Image\n<image>What?;{path}\n")
    pd.DataFrame([row | {"images": [path]}]).to_csv("data/c.csv")
    records = [{"bytes": png, "path": "missing.png"}], [{"bytes": None, "path": path}]
    pd.DataFrame([row | {"images": source} for source in records]).to_parquet("data/d.parquet")
    datasets.Dataset.from_list([row | {"images": [IMAGE]}]).save_to_disk("saved")
    assert load_prompts("data/*.*,saved") == [expected] * 6


def test_dataset_mixes_rows_with_zero_and_several_images():
    rows = [
        {"prompt": "Hi"},
        {"prompt": "<image> or <image>", "images": [IMAGE, make_random_image(16, 16)]},
    ]
    (_, no_images), (tokens, (first, second)) = load_prompts(pd.DataFrame(rows))
    assert no_images == ()
    assert tokens.count(IMAGE_ID) == 16
    assert tokens[first.start - 1 : first.start + 16] == [START_ID, *[IMAGE_ID] * 15, END_ID]
    assert tokens[second.start - 1 : second.start + 2] == [START_ID, IMAGE_ID, END_ID]


def test_dataset_inserts_missing_placeholders_before_first_user_message():
    images = [Image.new("RGB", (16, 16), color) for color in ("red", "blue")]
    explicit = [SYSTEM, USER | {"content": "<image><image>3 * 5?"}]
    rows = [{"prompt": prompt, "images": images} for prompt in ([SYSTEM, USER], explicit)]
    actual, expected = load_prompts(rows)
    assert actual == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["missing.png"]}, "cannot read the image .*missing.png"),
        ({"images": [b"not an image"]}, "not one of PNG"),
        ({"images": [encode_image(IMAGE)[:-2000]]}, "truncated"),
        (
            {"images": [b"BM" + struct.pack("<12xIiiHH24x", 40, 9000, 9000, 1, 24)]},
            "more than 80,000,000 pixels",
        ),
        ({"images": [make_random_image(1, 300)]}, "aspect ratio"),
        ({"images": ["https://example.invalid/a.png"]}, "download it first"),
        ({"images": [7]}, "not a path"),
        ({"images": []}, r"1 <image> placeholder\(s\) for 0"),
        ({"images": [IMAGE] * 2}, r"1 <image> placeholder\(s\) for 2"),
        ({"prompt": "<image><|image_pad|>", "images": [IMAGE]}, "2 image token"),
    ],
)
def test_dataset_rejects_invalid_image_with_row_location(row, message):
    with pytest.raises(UsageError, match=f"row 1: .*{message}"):
        load_prompts([{"prompt": "Hi"}, {"prompt": "<image>"} | row])


def test_text_model_rejects_images_but_accepts_placeholder_text_and_labels():
    rows = [{"prompt": "The <image> tag"}, {"prompt": "Hi", "image": "cat"}]
    assert len(load_prompts(rows, "tiny")) == 2
    for row in (
        build_row_with_part({"type": "image", "image": IMAGE}),
        {"prompt": "Hi", "images": [IMAGE]},
    ):
        with pytest.raises(UsageError, match=r"row 0 has an image, but model\.name"):
            load_prompts([row], "tiny")


def test_dataset_drops_large_image_unless_max_pixels_scales_it(caplog):
    rows = [{"prompt": "Hi"}, {"prompt": "<image>", "images": [make_random_image(256, 256)]}]
    assert len(load_prompts(rows)) == 1
    assert "row 1 has 277" in caplog.text
    _, (tokens, [image]) = load_prompts(rows, max_pixels=128 * 128)
    assert tokens.count(IMAGE_ID) == image.token_count == 64
