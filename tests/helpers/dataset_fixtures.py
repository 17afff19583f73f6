"""Small datasets in the layouts of the real ones. Each photo has a red square with a shadow on a plain floor."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import ExifTags, Image

HEIGHT = 54
WIDTH = 96
OBJECT_SIZE = 16
OBJECT_TOP = 12
OBJECT_LEFT = 30
OBJECT_COLOR = (200, 30, 30)
SHADOW_HEIGHT = 8
SHADOW_VALUE = 90
FLOOR_VALUE = 180
OBJECT_BOTTOM = OBJECT_TOP + OBJECT_SIZE


def make_background():
    return np.full((HEIGHT, WIDTH, 3), FLOOR_VALUE, np.uint8)


def make_photo(left=OBJECT_LEFT):
    pixels = make_background()
    pixels[OBJECT_BOTTOM : OBJECT_BOTTOM + SHADOW_HEIGHT, left : left + OBJECT_SIZE] = SHADOW_VALUE
    pixels[OBJECT_TOP:OBJECT_BOTTOM, left : left + OBJECT_SIZE] = OBJECT_COLOR
    return pixels


def make_mask(left=OBJECT_LEFT, margin=0):
    """The margin is tripled at the bottom, where it takes in the shadow."""
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    pixels[OBJECT_TOP - margin : OBJECT_BOTTOM + 3 * margin, left - margin : left + OBJECT_SIZE + margin] = 255
    return pixels


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=98, subsampling=0, **options)


def _make_annotation(class_id, top, left, size):
    """Coordinates are at twice the images' resolution, as in RORD's labels."""
    corners = [(left, top), (left + size - 1, top), (left + size - 1, top + size - 1), (left, top + size - 1)]
    return {"Class_ID": class_id, "segmentation": [2 * value for corner in corners for value in corner]}


def make_rord_label():
    annotations = [
        _make_annotation("F38", OBJECT_TOP, OBJECT_LEFT, OBJECT_SIZE),
        _make_annotation("F38", 2, 70, 10),  # outside the coarse mask
        _make_annotation("BO1", OBJECT_BOTTOM, OBJECT_LEFT, 8),  # a background class
    ]
    return {
        "Raw_Data_Info.": {"Resolution": f"{2 * WIDTH}, {2 * HEIGHT}"},
        "Learning_Data_Info.": {"Annotation": annotations},
    }


def write_rord(root, variant="G0001"):
    """The background is a "G0001" frame in each scene, or in a "gt" directory; "flat" is the authors' copy."""
    coarse_mask = 255 - make_mask(margin=4)
    for split, scene in (("train", "A"), ("train", "B"), ("test" if variant == "flat" else "val", "C")):
        directory = root / split
        for frame in (f"{scene}_F0001", f"{scene}_F0002"):
            if variant == "flat":
                for name, pixels in (("img", make_photo()), ("gt", make_background()), ("mask", coarse_mask)):
                    save_image(directory / name / f"{frame}.png", pixels)
                continue
            background_name = f"gt/{scene}/{frame}.jpg" if variant == "gt" else f"img/{scene}/{scene}_G0001.jpg"
            save_image(directory / "img" / scene / f"{frame}.jpg", make_photo())
            save_image(directory / "mask" / scene / f"{frame}_M.png", coarse_mask)
            save_image(directory / background_name, make_background())
            (directory / "label" / scene).mkdir(parents=True, exist_ok=True)
            (directory / "label" / scene / f"{frame}.json").write_text(json.dumps(make_rord_label()))
    return root


ANYINSERTION_ROWS = (("train", "object", 0), ("train", "person", 0), ("test", "garment", 1))
ANYINSERTION_IMAGES = {
    "tar_image": make_photo(),
    "tar_mask": make_mask(),
    "ref_image": make_photo(left=8),
    "ref_mask": make_mask(left=8),
}


def write_anyinsertion(root):
    for split, category, index in ANYINSERTION_ROWS:
        for column, pixels in ANYINSERTION_IMAGES.items():
            save_image(root / "data" / split / category / column / f"{index}.png", pixels)
    return root


def _encode_parquet_image(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def write_anyinsertion_parquet(root):
    images = {column: _encode_parquet_image(pixels) for column, pixels in ANYINSERTION_IMAGES.items()}
    rows = [
        {"split": split, "category": category, "label": "box", "id": f"{split}/{category}/{index}", **images}
        for split, category, index in ANYINSERTION_ROWS
    ]
    (root / "mask-prompt").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "mask-prompt" / "shard-0.parquet")
    return root


def write_custom_pairs(root, names=("a", "b", "c"), directories=("photo", "mask", "empty")):
    images = {"photo": make_photo(), "mask": make_mask(), "empty": make_background(), "reference": make_photo(left=8)}
    for name in names:
        for directory in directories:
            save_image(root / directory / f"{name}.png", images[directory])
    return root


def write_removalbench(root):
    write_custom_pairs(root, names=("0", "1"))
    for old_name, new_name in (("photo", "images"), ("mask", "masks"), ("empty", "gt")):
        (root / old_name).rename(root / new_name)
    return root


def write_res(root):
    """The photos are stored rotated, with an EXIF orientation, and the masks are at half their resolution."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for pair in ("p1", "p2"):
        for view, left in ((1, OBJECT_LEFT), (2, OBJECT_LEFT + 20)):
            save_image(root / f"{pair}_{view}.jpg", np.rot90(make_photo(left)), exif=exif)
            save_image(root / f"{pair}_{view}_mask.png", make_mask(left)[::2, ::2])
    amodal_mask = np.maximum(make_mask(OBJECT_LEFT + 20), make_mask(OBJECT_LEFT + 28))
    save_image(root / "p2_2_amodal.png", amodal_mask[::2, ::2])
    return root
