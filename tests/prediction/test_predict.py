import csv
import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_fractal as kf
from keras_fractal.prediction.sorting import Sorter
from tests.helpers import CLASSES, photo


@pytest.fixture(scope="module")
def classifier(exported):
    return kf.load(exported.parent)


def test_every_kind_of_image_gets_the_same_answer(classifier):
    (exif := Image.Exif())[0x0112] = 6
    photo().save("turned.png", exif=exif)
    upright = np.rot90(photo(), -1)
    expected = classifier.predict(upright)
    assert list(expected) == ["label", "class_id", "probability", "unsure"]
    content = Path("turned.png").read_bytes()
    kinds = ["turned.png", Path("turned.png"), content, Image.open("turned.png"), upright / 255, upright / 1.0]
    kinds += [upright.astype(int), upright.tolist(), upright.astype("uint16") * 257]
    for answer in [*map(classifier.predict, [*kinds, io.BytesIO(content)]), *classifier.predict(kinds)]:
        assert {name: answer[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert classifier.predict(np.stack([upright, upright]) / 255) == [pytest.approx(expected, abs=1e-5)] * 2
    assert [answer["path"] for answer in [*classifier.classify("turned.png"), *classifier.predict(".")]] == [
        "turned.png",
        "./turned.png",
    ]
    assert classifier.predict([]) == []
    thresholds = expected["probability"] - 0.01, expected["probability"] + 0.01
    assert [dataclasses.replace(classifier, threshold=t).predict(upright)["unsure"] for t in thresholds] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    "wrong", ["gone.png", b"text", 7, np.full((8, 8, 3), -1.0), np.full((8, 8, 3), np.nan), np.zeros((3, 8, 8))]
)
def test_what_is_no_image_raises(classifier, wrong):
    with pytest.raises(ValueError, match=r"Cannot read|Received"):
        classifier.predict(wrong)


def test_the_spreadsheet_and_the_folders(cli, trained, shapes):
    Path("in").mkdir()
    for name, source in {"=a.png": CLASSES[1], "in/=a.png": CLASSES[1], "in/b.png": CLASSES[2]}.items():
        shutil.copy(shapes / source / f"{len(name)}.png", name)
    Image.new("RGB", (12, 12), "grey").save("in/blank.png")
    Path("in/bad.jpg").write_text("no")
    for _ in range(2):
        flags = "--output=out/answers.csv", "--sort_into=sorted", "--top_k=2"
        assert cli("predict", f"--run_dir={trained.folder.path}", *flags, "=a.png", "in")[0] == 1
    rows = list(csv.DictReader(Path("out/answers.csv").read_text("utf-8").splitlines()))
    assert [(row["path"], row["unsure"], bool(row["error"])) for row in rows] == [
        ("'=a.png", "False", False),
        ("in/=a.png", "False", False),
        ("in/b.png", "False", False),
        ("in/bad.jpg", "", True),
        ("in/blank.png", "True", False),
    ]
    assert rows[0]["label"] == CLASSES[1] != rows[0]["label_2"]
    copies = {"café/=a.png": "=a.png", "café/=a-2.png": "in/=a.png", "猫/b.png": "in/b.png"}
    copies["unsure/blank.png"] = "in/blank.png"
    found = {str(path.relative_to("sorted")): path.read_bytes() for path in Path("sorted").glob("*/*")}
    assert found == {name: Path(original).read_bytes() for name, original in copies.items()}


def test_no_class_name_leaves_the_folder_or_joins_the_unsure():
    Path("x.png").write_text("x")
    names = ["../up", "/root", "..", "Unsure", "a/b", "a%2Fb"]
    sorter = Sorter(Path("sorted"), names)
    for name, unsure in [*((name, False) for name in names), ("a/b", True)]:
        sorter.add(Path("x.png"), name, unsure)
    assert len(list(Path("sorted").glob("*/x.png"))) == len(names) + 1
    assert Path("sorted/_unsure/x.png").exists()
