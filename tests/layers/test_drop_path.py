import keras
import numpy as np
import pytest

from keras_fractal.layers import DropPath
from keras_fractal.layers.drop_path import draw, sample_joins

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="TensorFlow's modes")


@pytest.mark.parametrize("make", [keras.random.SeedGenerator, np.random.default_rng])
def test_local_frequencies_follow_the_paper(make):
    source = make(0)
    joins = np.tile([[True, True, True], [False, True, True], [False, False, True]], (40_000, 1, 1))
    kept = np.asarray(sample_joins(joins, 0.15, 0.0, draw(joins, source))[0])
    # An input stays with 0.85, or comes back as one of k after all k dropped.
    expected = [[0.85 + 0.15**3 / 3] * 3, [0, *[0.85 + 0.15**2 / 2] * 2], [0, 0, 1]]
    np.testing.assert_allclose(kept.mean(0), expected, atol=0.006)
    assert kept.any(-1).all()


def test_half_of_the_steps_take_one_uniform_column_in_every_block():
    layer, columns = DropPath(4, 3, seed=0), []
    for _ in range(600):
        live, (_, is_global) = map(np.asarray, layer(np.zeros(1), training=True))
        if is_global:
            (column,) = np.flatnonzero(live.any((0, 1)))
            np.testing.assert_array_equal(live[..., column], layer.units[..., column])
            columns.append(column)
    np.testing.assert_allclose(np.bincount(columns) / 600, 1 / 6, atol=0.045)


@pytest.mark.parametrize("C", [2, 3, 5])
def test_a_unit_is_live_only_on_a_path_from_input_to_output(C):
    layer = DropPath(3, C, 0.5, 0.0, seed=0)
    for _ in range(20):
        for block in np.asarray(layer(np.zeros(1), training=True)[0]):
            ends = {row + 1 for row, _ in np.argwhere(block)}
            starts = {row + 1 - 2 ** (C - 1 - column) for row, column in np.argwhere(block)}
            assert starts - {0} == ends - {2 ** (C - 1)}
            assert 0 in starts


@on_tensorflow
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_masks_change_between_steps_without_retracing(mode):
    import tensorflow as tf

    layer, traces = DropPath(3, 3, seed=0), []

    def sample():
        traces.append(1)
        return layer(tf.zeros(1), training=True)[0]

    step = sample if mode == "eager" else tf.function(sample, jit_compile=mode == "xla")
    assert len({step().numpy().tobytes() for _ in range(20)}) > 6
    assert mode == "eager" or len(traces) == 1
