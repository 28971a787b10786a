import gzip
import os
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from keras_fractal.data import dataset as datasets
from keras_fractal.data.batches import Batches
from keras_fractal.data.decoding import read_image
from keras_fractal.data.opening import open_source
from keras_fractal.data.splitting import check_classes, divide
from keras_fractal.data.view import View
from tests.helpers import CLASSES, encode, photo, write_shapes


def load(source, size, crop, for_crops):
    return datasets.load(source, View((*size, 3), crop), for_crops, None)


def counts(source):
    return {name: np.bincount(source.labels[indices], minlength=3).tolist() for name, indices in source.splits.items()}


@pytest.mark.parametrize("validation", ["val", "Valid", "VALIDATION"])
def test_splits_match_classes_by_name(tmp_path, validation):
    write_shapes(tmp_path / "Train", 3)
    write_shapes(tmp_path / validation, 2, [unicodedata.normalize("NFD", "café"), "猫"])
    write_shapes(tmp_path / "TEST", 1, ["猫"])
    source = divide(open_source(str(tmp_path)), 0.1, 0.1)
    assert source.class_names == CLASSES
    assert counts(source) == {"train": [3, 3, 3], "validation": [0, 2, 2], "test": [0, 0, 1]}


def test_a_made_split_is_stratified_disjoint_and_repeatable(shapes):
    one, other = (divide(open_source(str(shapes)), 0.2, 0.1) for _ in range(2))
    assert counts(one) == {"train": [28] * 3, "validation": [8] * 3, "test": [4] * 3}
    assert sorted(np.concatenate(list(one.splits.values()))) == list(range(120))
    np.testing.assert_equal(one.splits, other.splits)
    np.testing.assert_equal(divide(open_source(str(shapes)), 0.3, 0.1, 30).splits["test"], one.splits["test"])


def test_test_images_stay_so_when_the_folder_grows(tmp_path):
    held_out = []
    for count in (40, 41):
        source = divide(open_source(str(write_shapes(tmp_path, count))), 0.1, 0.1)
        held_out.append({source.identities[i] for i in source.splits["test"]})
    assert {Path(path).name for path in held_out[1] - held_out[0]} <= {"40.png"}


def test_clutter_is_ignored_and_bad_images_are_named(tmp_path, caplog):
    write_shapes(tmp_path, 2)
    good = encode(photo(12, 12), "PNG")
    clutter = [".DS_Store", "猫/._0.png", "猫/Thumbs.db", "__MACOSX/猫/0.png", ".git/0.png", "猫/.cache/0.png"]
    files = dict.fromkeys([*clutter, "runs/a/.lock", "runs/a/curves.png", "猫/deep/er/a.TXT", "猫/bare"], good)
    files |= {"猫/notes.txt": b"BMW", "docs/a.csv": b"1", "猫/cut.png": good[:60], "café/phone.HEIC": b"ftypheic"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    os.symlink(tmp_path, tmp_path / "猫/loop")
    dataset = load(divide(open_source(str(tmp_path)), 0, 0), (12, 12), 1, False)
    assert dataset.class_names == CLASSES
    assert np.bincount(dataset.train.labels).tolist() == [2, 2, 4]
    assert [os.path.basename(path) for path in dataset.train.skipped] == ["phone.HEIC", "cut.png"]
    assert all(path in caplog.text for path in dataset.train.skipped)


def test_train_can_be_a_class_but_not_ambiguously(tmp_path):
    assert open_source(str(write_shapes(tmp_path / "a", 1, ["bus", "train"]))).class_names == ["bus", "train"]
    write_shapes(tmp_path / "b/train", 1)
    write_shapes(tmp_path / "b/extra", 1)
    with pytest.raises(ValueError, match=r"both splits \(train\) and other folders of images \(extra\)"):
        open_source(str(tmp_path / "b"))


def test_a_class_spelt_two_ways_is_refused(tmp_path):
    write_shapes(tmp_path / "train", 1, ["cat", "dog"])
    write_shapes(tmp_path / "test", 1, ["Cat", "dog"])
    with pytest.raises(ValueError, match="'cat' is spelt 'Cat'"):
        check_classes(open_source(str(tmp_path)))


def test_an_epoch_shows_every_image_and_mirrors_it_every_second_time(shapes):
    dataset = load(divide(open_source(str(shapes)), 0, 0), (12, 12), 1, False)
    batches = Batches(dataset, 50, mirror=True)
    seen = {(image.tobytes(), label) for step in range(6) for image, label in zip(*batches.at(step), strict=True)}
    train = dataset.train
    assert seen == {(train[i][:, ::side].tobytes(), train.labels[i]) for i in range(120) for side in (1, -1)}


@pytest.mark.parametrize("augment", ["shift", "reflect", "crop"])
def test_replicas_get_different_parts_of_one_global_batch(shapes, augment):
    dataset = load(divide(open_source(str(shapes)), 0, 0), (12, 12), 1, augment == "crop")
    batches = Batches(dataset, 10, 1, augment, 2, 0.3, True)
    whole = batches.at(7)[0]
    np.testing.assert_array_equal(whole, np.concatenate([batches.at(7, slice(i, i + 5))[0] for i in (0, 5)]))
    assert not np.array_equal(whole, Batches(dataset, 10, 1, mirror=True).at(7)[0])
    np.testing.assert_array_equal(next(batches.for_calibration()), Batches(dataset, 10, 1, mirror=True).at(0)[0])


def test_memory_stays_flat_at_ten_times_the_photographs(tmp_path):
    peaks = []
    for count in (20, 200):
        for i in range(count):
            (folder := tmp_path / str(count) / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
            photo(200, 260 + i % 3, i).save(folder / f"{i}.jpg")
        tracemalloc.start()
        dataset = load(divide(open_source(str(folder.parent)), 0, 0), (96, 96), 1, True)
        crops = Batches(dataset, 8, augment="crop", min_area=0.3).at(0)[0]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert crops.shape == (8, 96, 96, 3)
    assert peaks[1] < 1.5 * peaks[0]


def test_tensorflow_datasets_from_archives_that_were_compressed_anew(tmp_path, monkeypatch):
    from tensorflow_datasets.image_classification import mnist

    # TFDS_DATA_DIR is read only on import.
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "prepared"))
    for prefix, split, count in (("train", "TRAIN", 20), ("t10k", "TEST", 10)):
        monkeypatch.setattr(mnist, f"_{split}_EXAMPLES", count)
        labels = np.arange(count, dtype="uint8") % 10
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
        images = bytes(16) + np.repeat(labels + 100, 28 * 28).tobytes()
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    source = open_source("fashion_mnist", str(tmp_path))
    assert source.class_names[1] == "Trouser"
    assert {name: len(indices) for name, indices in source.splits.items()} == {"train": 20, "test": 10}
    assert [read_image(source.item(i)).max() - 100 for i in range(30)] == source.labels.tolist()
    assert [path.name for path in (tmp_path / "prepared").iterdir()] == ["archives"]
    archive = tmp_path / "train-images-idx3-ubyte.gz"
    archive.write_bytes(archive.read_bytes()[:40])
    with pytest.raises(ValueError, match="An archive there is damaged"):
        open_source("fashion_mnist", str(tmp_path))


def test_a_large_set_of_photographs_is_kept_as_jpegs_that_look_the_same(tmp_path, monkeypatch):
    for i in range(4):
        (folder := tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        photo(200, 260, i).save(folder / f"{i}.png")
    source = divide(open_source(str(tmp_path)), 0, 0)
    raw = load(source, (64, 64), 1, True).train
    monkeypatch.setattr("keras_fractal.data.images.MAX_RAW_BYTES", 200_000)
    packed = load(source, (64, 64), 1, True).train
    assert all(0 < np.abs(raw[i].astype(int) - packed[i]).mean() < 1.5 for i in range(4))
