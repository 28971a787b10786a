"""Copies, mirroring, and the range and the background of a data set."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from keras_fractal.training.start import new_plan
from tests.helpers import arrow, photo, pixels, save, scene


def variant(picture, kind, rng):
    if kind == "saved again":
        return picture.resize((side := int(rng.integers(40, 90)), side))
    if kind == "turned":
        return picture.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR)
    left, top, right, bottom = rng.integers(0, 5, 4).tolist()
    picture = ImageEnhance.Brightness(picture.crop((left, top, 64 - right, 64 - bottom))).enhance(rng.uniform(0.8, 1.1))
    return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else picture


def sides(prepared, key):
    """For each key of an image's path, the splits that have it."""
    found = {}
    for name, indices in prepared.source.splits.items():
        for index in indices:
            found.setdefault(key(Path(prepared.source.identities[index])), set()).add(name)
    return found


@pytest.mark.parametrize("kind", ["saved again", "turned", "cropped, relit and mirrored"])
def test_copies_stay_on_one_side_whatever_their_names(kind):
    rng = np.random.default_rng(0)
    for picture in range(80):
        for copy in range(6):
            save(variant(scene(picture), kind, rng), f"data/{'xy'[picture % 2] * 2}/{copy}{picture:02}.jpg")
    prepared = new_plan({"data": "data"})
    assert {len(splits) for splits in sides(prepared, lambda path: path.stem[1:]).values()} == {1}
    assert len(set(prepared.survey.pictures)) == 80
    assert [len(prepared.source.splits[name]) for name in ("test", "validation")] == [48, 48]


def test_variants_that_are_named_as_such_and_a_tables_groups_stay_on_one_side():
    rows = ["file,label,Patient ID"]
    for i in range(120):
        save(scene(i), f"data/{'xy'[i % 2] * 2}/p{i % 30}_jpg.rf.{i:032x}.jpg")
        rows.append(f"{save(scene(i), f'flat/{i % 15}_{i}.png')},{i % 2},{i % 15}")
    Path("labels.csv").write_text("\n".join([*rows, "flat/gone.png,0,1"]))
    for data, count in (("data", 30), ("labels.csv", 15)):
        prepared = new_plan({"data": data})
        found = sides(prepared, lambda path: path.name.split("_")[0])
        assert (len(found), {len(splits) for splits in found.values()}, len(prepared.source.splits)) == (count, {1}, 3)
    assert [Path(path).name for path in prepared.survey.images.skipped.values()] == ["gone.png"]


def test_pictures_that_are_only_alike_are_not_merged():
    assert len(set(new_plan({}).survey.pictures)) == 1797
    for i in range(200):
        fixed_camera = np.asarray(scene(0)) // 2 + pixels(64, 64, 3, seed=i) // 16
        save(Image.fromarray(fixed_camera), f"data/{'xy'[i % 2] * 2}/{i}.png")
    assert len(set(new_plan({"data": "data"}).survey.pictures)) == 200


def test_one_picture_in_two_classes_is_named():
    for i in range(20):
        save(scene(i), f"data/{'xy'[i % 2] * 2}/{i}.png")
    save(scene(0), "data/yy/twin.jpg")
    (note,) = [note for note in new_plan({"data": "data"}).notes if "two classes" in note]
    assert "xx/0.png (xx)" in note
    assert "yy/twin.jpg (yy)" in note


@pytest.mark.parametrize(
    ("angles", "mirror"),
    [
        ({"TurnLeft": 180, "TurnRight": 0}, False),
        ({"23-L": 180, "23-R": 0, "ahead": 90}, False),
        ({"left_lane_up": 90, "right_lane_down": 270}, True),
        ({"east": 0, "north": 90}, True),
    ],
)
def test_the_images_decide_whether_to_mirror(angles, mirror):
    rng = np.random.default_rng(0)
    for name, angle in angles.items():
        for i in range(40):
            save(arrow(angle, rng), f"data/{name}/{i}.png")
    prepared = new_plan({"data": "data"})
    assert prepared.plan.mirror == mirror
    assert prepared.notes[-1].startswith(f"Mirroring is {'on' if mirror else 'off'}")


def test_digits_are_not_mirrored_under_any_names():
    from sklearn.datasets import load_digits

    digits = load_digits()
    assert not new_plan({"data": (digits.images / 16, [f"class {label}" for label in digits.target])}).plan.mirror


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_share_the_range_that_they_use(bits):
    for i in range(20):
        grey = np.asarray(photo(12, 12, i).convert("L"), "uint16") // (1 + 3 * (i % 2))
        save(Image.fromarray(grey << bits - 8), f"data/{'xy'[i % 2] * 2}/{i}.{'png' if i % 4 else 'tif'}")
    train = new_plan({"data": "data"}).load(None).train
    for place, path in enumerate(train.identities):
        np.testing.assert_array_equal(train[place][..., 0], np.asarray(Image.open(path)) >> bits - 8)


@pytest.mark.parametrize(("colours", "background"), [(["red"], 255), (["white"], 0), (["white", "black"], 128)])
def test_shapes_on_transparency_stay_visible(colours, background):
    for i in range(20):
        ImageDraw.Draw(image := Image.new("RGBA", (24, 24))).ellipse((i, 2, 23, 20), colours[i % len(colours)])
        save(image, f"data/{'xy'[i % 2] * 2}/{i}.png")
    prepared = new_plan({"data": "data"})
    train = prepared.load(None).train
    assert prepared.plan.background == background
    assert min(np.ptp(train[i]) for i in range(len(train))) >= 127


def test_a_set_that_decodes_alike_is_refused():
    for i in range(6):
        save(Image.new("RGBA", (200 + i, 100), (i, 0, 0, 0)), f"data/{'xy'[i % 2] * 2}/{i}.png")
    with pytest.raises(ValueError, match="look the same"):
        new_plan({"data": "data"})
