"""One checker for all layers."""

import keras
import numpy as np
import pytest

from keras_fractal import layers
from tests.helpers import numpy, pixels

APPLY = {
    "BatchNorm": lambda x: layers.BatchNorm(0.2, seed=1)(x),
    "Chain": lambda x: layers.Chain([layers.Conv(4, 1), layers.BatchNorm()])(x),
    "Conv": lambda x: layers.Conv(4, 3, padding="same")(x),
    "Caffe": lambda x: layers.Conv(6, 3, kernel_initializer=layers.Caffe(1))(x),
    "Dirac": lambda x: layers.Conv(6, 3, kernel_initializer=layers.Dirac(1))(x),
    "Glorot": lambda x: layers.Conv(6, 3, kernel_initializer=layers.Glorot(1))(x),
    "He": lambda x: layers.Conv(6, 3, kernel_initializer=layers.He(1))(x),
    "Halve": lambda x: layers.Halve()(x),
    "FractalJoin": lambda x: layers.FractalJoin((0.1, 0.5), 0.3, seed=1)([x, layers.Conv(4, 1)(x)]),
    "ResidualUnit": lambda x: layers.ResidualUnit(2, 2, version=2, bottleneck=True)(x),
    "Branch": lambda x: layers.Branch([layers.Conv(4, 1), layers.BatchNorm()], (0, 1, 0))(
        x, **dict(zip(("live", "tracks"), layers.DropPath(1, 2)(x), strict=True))
    ),
}


def test_no_layer_is_missing():
    assert {*APPLY, "DropPath"} == set(layers.__all__)


@pytest.mark.parametrize(("name", "policy"), [*((name, "mixed_bfloat16") for name in APPLY), ("Branch", "float32")])
def test_fits_saves_and_reloads(name, policy):
    keras.config.set_dtype_policy(policy)
    inputs = keras.Input((5, 5, 3))
    model = keras.Model(inputs, APPLY[name](keras.layers.Conv2D(4, 1)(inputs)))
    x = pixels(8, 5, 5, 3) / 255
    before = model.get_weights()[0]
    model.compile("sgd", "mse")
    model.fit(x, np.ones((8, *model.output_shape[1:])), batch_size=2, verbose=0)
    assert not np.array_equal(before, model.get_weights()[0])
    assert keras.backend.standardize_dtype(model(x).dtype) == policy.removeprefix("mixed_")
    model.save("model.keras")
    np.testing.assert_array_equal(numpy(keras.saving.load_model("model.keras")(x)), numpy(model(x)))


@pytest.mark.parametrize(
    ("kind", "variance"),
    [(layers.Glorot, 2 / (9 * (32 + 96))), (layers.He, 2 / (9 * 32)), (layers.Caffe, 1 / (9 * 32))],
)
def test_initial_weights_have_the_papers_variance(kind, variance):
    kernel = numpy(kind(0)((3, 3, 32, 96)))
    assert (kernel.mean(), kernel.var()) == (pytest.approx(0, abs=2e-3), pytest.approx(variance, rel=0.03))
    assert not np.array_equal(numpy(kind()((9, 9))), numpy(kind()((9, 9))))


def test_join_is_the_mean_of_its_live_inputs():
    inputs = [np.full((1, 1), value, "float32") for value in (1, 10, 100)]
    join = layers.FractalJoin((0.0, 0.5, 1.0), seed=0)
    assert numpy(join(inputs)).item() == pytest.approx(37)
    assert {numpy(join(inputs, training=True)).item() for _ in range(30)} == {1, 5.5}


def test_joins_with_one_seed_keep_the_same_column():
    inputs = [np.full((1, 1), value, "float32") for value in (1, 2, 3)]
    joins = [layers.FractalJoin(global_drop=1.0, seed=3) for _ in range(2)]
    chosen = {tuple(numpy(join(inputs, training=True)).item() for join in joins) for _ in range(30)}
    assert chosen == {(1, 1), (2, 2), (3, 3)}


def test_batch_norm_equals_stock_keras():
    x = pixels(64, 6, 6, 3).astype("float32")
    ours, stock = layers.BatchNorm(), keras.layers.BatchNormalization(momentum=0, epsilon=1e-5)
    for training in (True, False):
        np.testing.assert_allclose(numpy(ours(x, training=training)), numpy(stock(x, training=training)), atol=1e-3)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="TensorFlow's kernels")
def test_batch_norm_of_padded_channels_equals_the_plain_one():
    import tensorflow as tf

    rng = np.random.default_rng(0)
    inputs = [tf.constant(rng.normal(size=shape), "float32") for shape in ((4, 3, 3, 13), 13, 13)]
    results = []
    for normalize in (layers.kernels.normalize_batch, tf.compat.v1.nn.fused_batch_norm):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = normalize(*inputs, epsilon=1e-5)
            y = outputs[0] ** 3
        results.append([*outputs, *tape.gradient(y, inputs)])
    for fast, plain in zip(*results, strict=True):
        np.testing.assert_allclose(fast, plain, rtol=1e-4, atol=1e-3)


def test_statistics_describe_the_input_without_dropout():
    x = np.random.default_rng(0).normal(3, 2, (200, 16, 16, 2)).astype("float32")
    norm = layers.BatchNorm(0.4, seed=0)
    y = numpy(norm(x, training=True))[..., 0]
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(0.4, abs=0.01)
    np.testing.assert_allclose(numpy(norm.moving_mean), 3, rtol=0.02)
    np.testing.assert_allclose(numpy(norm.moving_variance), 4, rtol=0.06)
