"""Folders, archives, tables and arrays as people have them."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from keras_fractal.data.decoding import read_image
from keras_fractal.data.opening import open_source
from keras_fractal.data.splitting import check_classes
from tests.helpers import encode, photo, pixels


def write(root, *names):
    for seed, name in enumerate(names):
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(photo(8, 8, seed), "PNG"))
    return root


def found(source):
    """Each image's split and class."""
    return sorted((split, source.class_names[source.labels[i]]) for split, rows in source.splits.items() for i in rows)


BOTH = [("test", "cats"), ("test", "dogs"), ("train", "cats"), ("train", "dogs")]


@pytest.mark.parametrize(
    "patterns",
    [
        ("training_set/{}", "test_set/{}"),
        ("Training Data/{}", "Testing Data/{}"),
        ("TrainSet/{}", "testset/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/pets/train/{}", "archive/pets/test/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_under_other_names_are_splits(patterns):
    write("data", *(f"{pattern.format(label)}/1.png" for pattern in patterns for label in ("cats", "dogs")))
    assert found(open_source("data")) == BOTH


def test_classes_may_sound_like_splits():
    write("data", "test_tube/1.png", "train_station/1.png")
    assert open_source("data").class_names == ["test_tube", "train_station"]


def test_siblings_with_the_same_subfolders_are_never_silently_classes():
    write("data", *(f"{day}/{label}/1.png" for day in ("monday", "friday") for label in ("cats", "dogs")))
    with pytest.raises(ValueError, match=r"(?s)'friday', 'monday' hold the same subfolders.*--folders=literal"):
        open_source("data")
    assert open_source("data", literal=True).class_names == ["friday", "monday"]
    assert found(open_source(["data/monday", "data/friday"])) == [("all", "cats")] * 2 + [("all", "dogs")] * 2


@pytest.mark.parametrize("place", ["test/unknown", "test", "test/test", "test1", "test_images"])
def test_unlabelled_images_are_left_out_and_said_to_be(place):
    source = open_source(write("data", "train/cats/1.png", "train/dogs/1.png", f"{place}/1.png", f"{place}/2.png"))
    assert found(source) == BOTH[2:]
    assert [sentence[:8] for sentence in source.left_out] == ["2 images"]


def test_splits_that_share_no_class_are_refused():
    source = open_source(write("data", "train/cats/1.png", "train/dogs/1.png", "test/cat/1.png", "test/dog/1.png"))
    with pytest.raises(ValueError, match="are not the training classes"):
        check_classes(source)


def test_repeated_data_is_merged_by_class_name():
    write("a", "train/cats/1.png", "test/dogs/1.png", "test/cats/1.png")
    source = open_source(["a", write("b", "dogs/1.png"), "./a"])
    assert found(source) == BOTH
    assert [source.item(i).parent.name for i in range(4)] == [source.class_names[label] for label in source.labels]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("table", [False, True])
def test_an_archive_is_the_folder_that_it_was_made_from(kind, table):
    write("packed/pets", *(["images/1.png", "images/é.png"] if table else ["猫/1.png", "dog/1.png", "dog/2.png"]))
    if table:
        Path("packed/pets/labels.csv").write_text("file,label\n1.png,猫\né.png,dog\n", "utf-8")
    write("packed/__MACOSX/pets", "dog/._1.png", "dog/3.png")
    archive, folder = open_source(shutil.make_archive("pets", kind, "packed")), open_source("packed/pets")
    assert (archive.class_names, archive.fingerprint()) == (["dog", "猫"], folder.fingerprint())
    np.testing.assert_array_equal(read_image(archive.item(1)), read_image(folder.item(1)))


def test_a_bad_archive_is_refused_and_writes_nothing():
    with zipfile.ZipFile("outside.zip", "w") as archive:
        archive.writestr("a/../../escaped.png", b"")
    huge = tarfile.TarInfo("a/1.png")
    huge.size = 10**11
    Path("huge.tar").write_bytes(huge.tobuf() + bytes(1024))
    with zipfile.ZipFile("huge.zip", "w") as archive:
        archive.writestr("a/1.png", b"")
        archive.filelist[0].file_size = 10**11
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as archive:
        archive.writestr("a/1.png", bytes(999))
    Path("cut.zip").write_bytes(whole.getvalue()[:500])
    messages = {"outside.zip": "points outside", "huge.tar": "limit", "huge.zip": "limit", "cut.zip": "damaged"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            open_source(name)
    assert {path.name for path in Path().iterdir()} == set(messages)


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\nimages/a.png,007\nimages/b.png,7\n",
        "\ufeffFile Name;LABEL\r\n\r\nimages\\b.png;7\r\n;\r\nC:\\Users\\me\\images\\a.png;007",
        'sep=\t\nid\tbreed\n"a"\t 007 \nB\t7\n',
        "a.png,007\nb.png,7\na.png,007\n",
        ',class,picture,notes\n0,007,./images/a.png,"x, y"\n1,7,b.png,\n2,,c.png,\n',
    ],
)
def test_a_table_as_people_save_it(text):
    write("data", "images/a.png", "images/b.png", "images/c.png")
    Path("data/labels.csv").write_bytes(text.encode())
    for source in (open_source("data/labels.csv"), open_source("data")):
        assert (source.class_names, source.labels.tolist()) == (["007", "7"], [0, 1])
        assert source.keys == ["/images/a.png", "/images/b.png"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\na.png,é\n".encode("latin-1"), "not UTF-8"),
        (b"", "is empty"),
        (b"file,colour,size\na.png,1,2\n", "needs the columns"),
        (b"file,label\nx.png,1\n", "'x.png'"),
        (b"file,label\na.png,cat, big\n", "too many cells"),
        (b"file,label,split\na.png,1,fold3\n", "train, val or test"),
        (b"file,label\nb.png,1\n", "could be any of"),
    ],
)
def test_a_table_that_cannot_be_understood_says_why(content, message):
    write(".", "a.png", "one/b.png", "two/b.png")
    Path("labels.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        open_source("labels.csv")


def test_arrays_and_datasets_of_any_usual_kind_give_the_same_images():
    images, labels = pixels(12, 6, 6, 3), np.arange(12)
    dataset = tf.data.Dataset.from_tensor_slices((images, labels))
    kinds = [
        (images / 255, labels[:, None]),
        [list(images.astype("float32")), np.eye(12)],
        (tf.constant(images), list(map(str, labels))),
        dataset.shuffle(12).batch(5),
        dataset.map(lambda image, label: {"image": image, "label": label}),
    ]
    for source in map(open_source, kinds):
        for index, label in enumerate(source.labels):
            np.testing.assert_array_equal(source.item(index), images[int(source.class_names[label])])
    assert open_source(kinds[0]).class_names == list(map(str, range(12)))
    assert open_source(kinds[3]).fingerprint() == open_source(kinds[4]).fingerprint()
    parts = open_source({"train": dataset, "val": (images[:2], [10, 2])})
    assert parts.labels[parts.splits["validation"]].tolist() == [10, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((pixels(2, 3, 8, 8), [0, 1]), "1 to 4 channels"),
        ((pixels(2, 8, 8) / 64 - 2, [0, 1]), "normalises them itself"),
        ((pixels(2, 8, 8), [0]), "a label for each image"),
        ((pixels(2, 8, 8), [0.5, 1]), "one label"),
        ({"holiday": "digits"}, "keys of `data`"),
        (pixels(2, 8, 8), "must be a path"),
    ],
)
def test_arrays_that_cannot_be_understood_say_why(data, message):
    with pytest.raises(ValueError, match=message):
        open_source(data)
