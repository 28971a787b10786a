"""TensorFlow's fast paths against its plain operations, for the output and for both gradients."""

import keras
import numpy as np
import pytest

import keras_fractal as kf
from keras_fractal.layers import Conv, kernels
from tests.helpers import numpy, perturb, pixels

if keras.backend.backend() != "tensorflow":
    pytest.skip("TensorFlow's kernels", allow_module_level=True)

import tensorflow as tf

from keras_fractal.layers import winograd


def plain(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "SAME")


def random(*shapes):
    rng = np.random.default_rng(0)
    return [tf.constant(rng.normal(size=shape), "float32") for shape in shapes]


def with_gradients(function):
    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = function(*inputs)
            loss = tf.reduce_sum(tf.cast(y, "float32") ** 2)
        return [y, *tape.gradient(loss, inputs)]

    return run


def assert_close(found, expected, tolerance=1e-4):
    for one, other in zip(map(numpy, found), map(numpy, expected), strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, atol=tolerance * np.sqrt(np.mean(other**2)))


def operations(function, *inputs):
    graph = tf.function(function, autograph=False).get_concrete_function(*inputs).graph.as_graph_def()
    return {node.op for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def))}


@pytest.mark.parametrize(
    "size", [(1, 1), (2, 2), (1, 3), (2, 5), (3, 4), (7, 7), (8, 8), (3, 23), (9, 10), (13, 6), (16, 16)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.08)])
def test_winograd_equals_the_plain_convolution(size, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(winograd, "PIECE", 2 * size[0] * size[1] * 7)  # Pieces of two, two and one.
    inputs = [tf.cast(value, dtype) for value in random((5, *size, 7), (3, 3, 7, 3))]
    expected = with_gradients(plain)(*(tf.cast(value, "float32") for value in inputs))
    assert_close(with_gradients(winograd.convolve)(*inputs), expected, tolerance)


def test_bfloat16_is_not_rounded_towards_zero_on_any_cpu():
    inputs = [tf.cast(value, "bfloat16") for value in random((8, 4, 4, 64), (3, 3, 64, 64))]
    found, expected = numpy(winograd.convolve(*inputs)), numpy(plain(*map(numpy, inputs)))
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(expected), rel=2e-3)


@pytest.mark.parametrize("size", [(5, 7), (8, 8)])
def test_a_wide_small_map_is_transformed_at_once_with_the_same_result(size):
    inputs = random((3, *size, 129), (3, 3, 129, 5))
    assert_close(with_gradients(winograd.convolve)(*inputs), with_gradients(plain)(*inputs))


@pytest.mark.parametrize(("size", "side"), [(3, 5), (3, 11), (1, 5)])
def test_a_layer_takes_the_fast_path_in_a_graph_with_any_batch(size, side):
    conv = Conv(65, size, padding="same", use_bias=False)
    specs = tf.TensorSpec((None, side, side, 67)), tf.TensorSpec((size, size, 67, 65))
    run = with_gradients(lambda x, kernel: conv.convolution_op(x, kernel, training=True))
    assert "Conv2D" not in operations(run, *specs)
    traced = tf.function(run, input_signature=specs, autograph=False)
    for batch in (1, 37):
        inputs = random((batch, *specs[0].shape[1:]), specs[1].shape)
        assert_close(traced(*inputs), with_gradients(plain)(*inputs))
    assert traced(*random((0, *specs[0].shape[1:]), specs[1].shape))[0].shape == (0, side, side, 65)


@pytest.mark.parametrize(
    ("shape", "training", "dtype", "is_fast"),
    [
        ((8, 16, 16, 64), True, "float32", True),
        ((32, 8, 8, 128), False, "float32", False),  # Stock exports could not convert it.
        ((None, 16, 16, 64), True, "float32", True),
        ((None, 8, 8, 128), False, "float32", False),
        ((1, 16, 16, 64), True, "float32", False),
        ((8, 16, 16, 32), True, "float32", False),
        ((8, 3, 3, 32), True, "float32", False),
        ((1, 2, 2, 8), True, "float32", True),
        ((8, 1, 4, 8), True, "float32", True),
        ((8, 2, 2, 8), False, "float32", False),
        ((8, 2, 35, 64), True, "float32", False),
        ((8, None, None, 64), True, "float32", False),
        ((8, 16, 16, 64), True, "bfloat16", False),
        ((8, 4, 4, 64), True, "bfloat16", True),
        ((1, 2, 2, 64), True, "bfloat16", False),
        ((8, 4, 4, 64), True, "float16", False),
    ],
)
def test_the_shape_and_the_precision_choose_the_method(shape, training, dtype, is_fast):
    conv = Conv(shape[-1], 3, padding="same", use_bias=False, dtype=dtype)
    conv.build(shape)
    assert ("Conv2D" not in operations(lambda x: conv(x, training=training), tf.TensorSpec(shape, dtype))) == is_fast


@pytest.mark.parametrize("xla", [False, True])
def test_a_wide_network_takes_the_same_step_on_either_path(xla, monkeypatch):
    model = kf.build("fractal", B=2, C=2, widths=(64, 64), input_shape=(9, 11, 3), dropout=0.0, seed=0)
    sampler, images = model.get_layer("drop_path"), tf.constant(pixels(9, 9, 11, 3), "float32")

    def step(path):
        with tf.GradientTape() as tape, sampler.choosing(path):
            y = model(images, training=True)
            loss = tf.reduce_sum(y[:, 0])
        return [y, *tape.gradient(loss, [weight.value for weight in model.trainable_weights], None, "zero")]

    fast = tf.function(step, jit_compile=xla, autograph=False)(sampler.path(2))
    monkeypatch.setattr(winograd, "gains", lambda *arguments: False)
    assert_close(fast, step(sampler.path(2)), 5e-3)


def test_the_zeros_of_dead_branches_have_no_shape_that_could_be_folded():
    def shape(batch):
        hide = tf.function(kernels.hide_batch_size, autograph=False)
        return hide.get_concrete_function(tf.zeros((batch, 2, 2, 1)), tf.constant(True)).output_shapes

    assert (shape(100).as_list(), shape(2).as_list()) == ([None, 2, 2, 1], [2, 2, 2, 1])


@pytest.mark.usefixtures("png_only")
def test_a_saved_model_answers_alike_for_few_and_many_images(tmp_path):
    model = perturb(kf.build("fractal", B=3, C=1, widths=(128,) * 3, input_shape=(19, 17, 3), seed=0))
    images, path = pixels(40, 19, 17, 3), kf.export(model, tmp_path)
    serve = tf.saved_model.load(str(path)).signatures["serving_default"]
    expected = numpy(kf.fold(model)(images))
    for count in (0, 1, 40):
        np.testing.assert_allclose(serve(images=images[:count])["probabilities"], expected[:count], atol=1e-5)
    stored = (path / "saved_model.pb").read_bytes()
    assert b"BatchMatMulV2" in stored
    assert stored.count(kf.fold(model).get_weights()[2].tobytes()) == 2  # The full network, and its one column.


@pytest.mark.parametrize("size", [(2, 2), (3, 4), (1, 1), (7, 5)])
def test_halving_equals_plain_pooling(size):
    inputs = random((3, *size, 5))
    expected = with_gradients(lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"))(*inputs)
    assert_close(with_gradients(kernels.halve)(*inputs), expected)
