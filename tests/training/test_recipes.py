import keras
import numpy as np
import pytest

from keras_fractal.config.network import describe
from keras_fractal.config.recipes import resolve
from keras_fractal.data.sources import Source
from keras_fractal.models.fractal import Fractal
from keras_fractal.models.registry import family_arguments
from keras_fractal.training.optimizers import FusedSGD, Muon, ScaledAdam, Schedule


def resolved(size=(32, 32), count=50_000, **settings):
    image, splits = np.zeros((*size, 3), "uint8"), {"train": np.arange(count)}
    source = Source("pets", ["cat", "dog"], np.arange(count) % 2, splits, lambda i: image, ())
    return resolve({"val_fraction": 0.0, "test_fraction": 0.0} | settings, source)


@pytest.mark.parametrize("model", ["fractal", "fractalnet34", "resnet", "resnet50", "resnet164_v2", "plain20"])
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_plan_leaves_nothing_open(model, recipe):
    plan = resolved((300, 400), model=model, recipe=recipe)
    assert None not in plan.values().values()
    assert set(plan.network) == set(family_arguments(model)) - {"seed"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"epochs": 400, "batch_size": 100, "learning_rate": 0.02, "shift": 4, "mirror": True}),
        ({}, {"paths": "tied", "weight_decay": 5e-4, "decayed": "kernels", "bias_rate": 2}),
        ({"global_drop": 0.0}, {"paths": "sampled"}),
        ({"C": 1}, {"paths": "sampled"}),
        ({"model": "fractalnet34"}, {"epochs": 70, "batch_size": 32, "learning_rate": 0.001, "schedule": "late"}),
        ({"data": "svhn_cropped"}, {"epochs": 20, "mirror": False}),
        ({"data": "/data/not_svhn/svhn_cropped"}, {"epochs": 400}),
        ({"depth": 110}, {"epochs": 164, "batch_size": 128, "weight_decay": 1e-4, "warmup_steps": 400}),
        ({"depth": 20}, {"paths": "sampled", "decayed": "all", "bias_rate": 1}),
        ({"model": "resnet50", "size": (300, 400)}, {"epochs": 90, "image_size": (224, 224), "augment": "crop"}),
        ({"epochs": 3, "learning_rate": 0.5}, {"epochs": 3, "learning_rate": 0.5, "optimizer": "sgd"}),
    ],
)
def test_the_paper_recipe(given, expected):
    assert expected.items() <= resolved(recipe="paper", **given).values().items()
    assert describe(resolved(recipe="paper").values()) == Fractal(affine=False, initializer="caffe").complete()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"distill": 0.5, "paths": "sampled"}, "needs `paths`"),
        ({"bias_rate": 2.0}, "needs the optimizer `sgd`"),
        ({"scales": (0.5, 1), "minutes": 1.0}, "`scales` cannot"),
        ({"scales": (0.5, 2)}, "`scales` must be a number from 0.1 to 1"),
        ({"scales": ()}, "`scales` must be a number"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        resolved(**given)


@pytest.mark.parametrize("size", [(4, 4), (8, 8), (28, 28), (32, 64), (96, 96), (3000, 4000), (9, 500)])
def test_the_fast_recipe_sizes_a_network_to_any_data(size):
    plan = resolved(size, 500)
    assert (plan.augment == "crop") == (max(size) > 96)
    assert resolved((9, 9), 9, **plan.values()) == plan


@pytest.mark.parametrize(
    ("size", "settings", "expected"),
    [
        ((640, 120), {}, (144, 24)),
        ((32, 160), {}, (32, 144)),
        ((3000, 4000), {"weights": "imagenet"}, (128, 192)),
        ((640, 120), {"crop": 0.9}, (64, 64)),
    ],
)
def test_the_input_follows_the_aspect_of_the_images(size, settings, expected):
    plan = resolved(size, 500, **settings)
    assert (plan.image_size, plan.fit) == (expected, "centre" if "crop" in settings else "whole")


@pytest.mark.parametrize(
    ("count", "given", "columns"),
    [(500, {}, 3), (50_000, {}, 2), (50_000, {"C": 3}, 3), (50_000, {"local_drop": (0.1, 0.1, 0.0)}, 3)],
)
def test_a_large_set_gets_two_columns_unless_the_settings_imply_three(count, given, columns):
    assert resolved(count=count, **given).network["C"] == columns


def test_blocks_that_need_the_whole_image_drop_the_stem():
    network = describe(resolved(B=5, C=3).values())
    assert (network.stem, network.widths) == (None, (64, 128, 256, 512, 512))
    assert [resolved((300, 400), B=B).network["stem"] for B in (4, 5, 6)] == ["imagenet", "pool", "none"]


def test_schedules():
    def rates(schedule, steps):
        return pytest.approx([float(schedule(step)) for step in steps], rel=1e-4)

    assert rates(Schedule("halving", 0.02, 400), [199, 200, 300, 350, 375]) == [0.02, 2e-3, 2e-4, 2e-5, 2e-6]
    assert rates(Schedule("quarters", 0.1, 64_000, 400), [399, 400, 32_000, 48_000]) == [0.01, 0.1, 0.01, 0.001]
    assert rates(Schedule("linear", 1, 11, 1), [0, 1, 6, 10]) == [0.5, 1, 0.5, 0.1]


def test_muon_takes_an_orthogonal_step_and_leaves_a_dead_kernel_alone():
    rng = np.random.default_rng(0)
    start, gradient = rng.normal(size=(2, 3, 3, 4, 4)).astype("float32")
    start *= 2 / np.linalg.norm(start)
    live, dead = keras.Variable(start), keras.Variable(start * 3)
    Muon(0.1).apply(
        [keras.ops.convert_to_tensor(g, "float32") for g in (gradient * [1, 2, 4, 8], 0 * gradient)], [live, dead]
    )
    step = (start - live.numpy()).reshape(-1, 4) / 0.1
    np.testing.assert_allclose(np.linalg.svd(step, compute_uv=False), 1, atol=0.35)
    assert np.vdot(step, gradient) > 0
    np.testing.assert_array_equal(dead.numpy(), start * 3)
    x, (a, b, c) = (gradient * [1, 2, 4, 8]).reshape(-1, 4), Muon.NEWTON_SCHULZ
    x /= np.linalg.norm(x)
    for _ in range(3):
        x = a * x + b * x @ x.T @ x + c * x @ x.T @ x @ x.T @ x
    np.testing.assert_allclose(step, x, atol=1e-4)


@pytest.mark.parametrize("nesterov", [False, True])
def test_fused_sgd_equals_stock_keras(nesterov):
    start, *gradients = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")
    results = []
    for kind in (FusedSGD, keras.optimizers.SGD):
        weight, optimizer = keras.Variable(start), kind(0.1, 0.9, nesterov)
        for gradient in gradients:
            optimizer.apply([keras.ops.convert_to_tensor(gradient)], [weight])
        results.append([variable.numpy() for variable in (weight, *optimizer.variables)])
    for fused, stock in zip(*results, strict=True):
        np.testing.assert_allclose(fused, stock, atol=1e-6)


def test_scaled_adam_is_stock_adam_at_a_rate_that_follows_the_kernel_and_the_stage():
    start, *gradients = np.random.default_rng(0).normal(0, 0.1, (4, 3, 3, 4, 5)).astype("float32")
    weights = [keras.Variable(value) for value in (start, start[0, 0])]
    scaled = ScaledAdam(1e-3, {id(weights[0]): 0.5})
    twins = [(keras.Variable(weight.numpy()), keras.optimizers.Adam(1e-3)) for weight in weights]
    for gradient in gradients:
        pair = [keras.ops.convert_to_tensor(g) for g in (gradient, gradient[0, 0])]
        scaled.apply(pair, weights)
        twins[0][1].learning_rate = 1e-3 * 0.5 * np.sqrt(np.mean(twins[0][0].numpy() ** 2)) / 0.02
        for g, (twin, stock) in zip(pair, twins, strict=True):
            stock.apply([g], [twin])
    for weight, (twin, _) in zip(weights, twins, strict=True):
        np.testing.assert_allclose(weight.numpy(), twin.numpy(), atol=1e-6)
