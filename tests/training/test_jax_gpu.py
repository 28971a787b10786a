"""What JAX does for a GPU's sake equals the plain way. All of it also runs on a CPU."""

import keras
import numpy as np
import pytest

from keras_fractal.layers import kernels
from keras_fractal.training.devices import Devices
from keras_fractal.training.objective import Objective
from tests.helpers import perturb
from tests.trainers import batch_of, make_trainer, values_of

if keras.backend.backend() != "jax":
    pytest.skip("These are JAX's own.", allow_module_level=True)

import jax

from keras_fractal.layers import jax_kernels
from keras_fractal.training.paired import PairedObjective


def with_gradients(function, upstream, *arguments):
    y, backward, others = jax.vjp(function, *arguments, has_aux=True)
    return [np.asarray(part, "float32") for part in (y, *others, *backward(upstream.astype(y.dtype)))]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_batch_norm_in_one_pass_equals_that_in_float32(dtype):
    rng = np.random.default_rng(0)
    x, upstream = (rng.normal(mean, 1, (6, 5, 4, 3)).astype(dtype) for mean in ([0, -3, 30], 0.5))
    gamma, beta = rng.normal(size=(2, 3)).astype("float32")

    def normalize(x, gamma, beta):
        y, *statistics = kernels.normalize_batch(x, gamma, beta, 1e-5)
        return y, statistics

    found, expected = (with_gradients(normalize, upstream, v, gamma, beta) for v in (x, x.astype("float32")))
    for ours, plain, tolerance in zip(found, expected, [8e-3, 1e-5, 1e-3, 8e-3, 1e-3, 1e-5], strict=True):
        np.testing.assert_allclose(ours, plain, tolerance, 1e-3)


def test_pooling_equals_the_stock_one_even_among_equals():
    x, upstream = (np.random.default_rng(0).integers(0, 3, (2, n, n + n // 2, 5)).astype("float32") for n in (4, 2))
    ways = jax_kernels.halve, lambda x: keras.ops.max_pool(x, 2, 2)
    found, expected = (with_gradients(lambda x, way=way: (way(x), ()), upstream, x) for way in ways)
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, plain)


@pytest.mark.parametrize(
    "settings",
    [
        {"C": 3, "recipe": "paper", "dropout": 0.3, "local_drop": 0.5, "paths": "tied"},
        {"stem": "conv", "pool": "after_join", "dropout_at": "block", "dropout": 0.3, "distill": 0.5},
    ],
)
def test_units_that_take_two_batches_at_once_equal_the_separate_passes(shapes, settings):
    trainer = make_trainer(shapes, **settings)
    model, plan, (batch, counts) = perturb(trainer.model), trainer.plan, (batch_of(trainer, 1), np.ones(3))
    assert Devices("GPU", True, "bfloat16").objective_for(plan) is PairedObjective
    assert type(trainer.objective) is Objective
    found, expected = (
        jax.jit(jax.value_and_grad(kind(model, plan, counts).__call__, has_aux=True))(*values_of(trainer), batch)
        for kind in (PairedObjective, Objective)
    )
    for ours, plain in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_steps_in_one_compiled_loop_equal_single_ones(shapes):
    weights = []
    for loops in (True, False):
        trainer = make_trainer(shapes, C=1, optimizer="sgd", epochs=1, steps_per_call=100)
        trainer.step.loops = loops
        trainer.fit()
        weights.append(np.concatenate([weight.ravel() for weight in trainer.model.get_weights()]))
    np.testing.assert_allclose(*weights, atol=1e-4)
