import re

import keras
import numpy as np
import pytest

import keras_fractal as kf
from keras_fractal.layers.residual import PLACEMENTS
from keras_fractal.models.columns import with_column
from keras_fractal.models.registry import configure
from tests.helpers import numpy, perturb, pixels

# Trainable parameters, from closed-form counts, and the papers' multiply-adds where they give them.
PUBLISHED = {
    "fractal": (20, 33_724_618),
    "fractalnet5_narrow": (5, 258_292),
    "fractalnet10_narrow": (10, 847_716),
    "fractalnet20_narrow": (20, 2_125_204),
    "fractalnet40_narrow": (40, 4_778_820),
    "fractalnet80_narrow": (80, 10_184_692),
    "fractalnet160_narrow": (160, 21_095_076),
    "resnet18": (18, 11_689_512, 1.8e9),
    "resnet34": (34, 21_797_672, 3.6e9),
    "resnet50_v1": (50, 25_557_032, 3.8e9),
    "resnet50": (50, 25_557_032, 4.09e9),
    "resnet101": (101, 44_549_160, 7.6e9),
    "resnet152": (152, 60_192_808, 11.3e9),
    "resnet20": (20, 269_722),
    "resnet32": (32, 464_154),
    "resnet44": (44, 658_586),
    "resnet56": (56, 853_018),
    "resnet110": (110, 1_727_962),
    "resnet1202": (1202, 19_421_274),
    "resnet164_v2": (164, 1_703_258),
    "resnet1001_v2": (1001, 10_327_706),
    "plain56": (56, 853_018),
}
# On JAX, each new shape of weight compiles its initializer.
NAMES = kf.list_models() if keras.backend.backend() == "tensorflow" else ["fractalnet20_narrow", "resnet20", "plain20"]


@pytest.mark.parametrize("name", NAMES)
def test_every_model_has_its_depth_and_published_size(name):
    with keras.StatelessScope(initialize_variables=False):  # Shapes are enough, and thousands of weights are slow.
        model = kf.build(name, **({"classes": 100} if "narrow" in name else {}))
    keras.backend.clear_session(free_memory=False)  # Or Keras would make them all in a later test.
    cost = kf.cost(model)
    assert cost.depth == int(re.findall(r"\d+", name + " 20")[0])
    assert cost.parameters == sum(np.prod(weight.shape) for weight in model.trainable_weights)
    if name in PUBLISHED:
        depth, parameters, *multiply_adds = PUBLISHED[name]
        assert (cost.depth, cost.parameters) == (depth, parameters)
        assert not multiply_adds or cost.multiply_adds == pytest.approx(multiply_adds[0], rel=0.02)


def test_columns_cost_their_own_units():
    model = kf.build("fractal", B=1, C=3, widths=(8,), input_shape=(4, 4, 8), classes=2)
    for column, units in ((1, 1), (2, 2), (3, 4), (None, 7)):
        assert kf.cost(model, column).multiply_adds == units * 9 * 8 * 8 * 16 + 8 * 2


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("fractal", {"B": 7}, "32x32.*nearest valid value is 5"),
        ("fractal", {"C": 40}, "nearest valid value is 7"),
        ("fractal", {"widths": (8, 8)}, r"5 entries.*nearest valid value is \(8, 8, 8, 8, 8\)"),
        ("fractal", {"local_drop": 1.5}, "nearest valid value is 1"),
        ("fractal", {"global_drop": -0.1}, "nearest valid value is 0"),
        ("fractal", {"dropout": 2}, "nearest valid value is 0.99"),
        ("fractal", {"depth": 20}, "no argument `depth`.*Valid arguments: B, C"),
        ("resnet", {"depth": 21}, r"6n\+2.*nearest valid value is 20"),
        ("resnet", {"version": 3}, "1, 1.5, 2"),
        ("resnet20", {"weights": "imagenet"}, "resnet18, resnet34 and resnet50"),
        ("resnet18", {"weights": "missing.safetensors"}, "path of a file"),
        ("resnt18", {}, "Did you mean resnet18"),
    ],
)
def test_impossible_sizes_are_refused_with_the_rule(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kf.build(name, **arguments)


def test_an_argument_selects_the_other_family_of_a_depth():
    assert configure("resnet", depth=50)[0].imagenet
    assert configure("resnet", depth=50, layout="cifar")[0].plan(50) == ((8, 8, 8), False)
    assert configure("resnet", depth=110, bottleneck=True)[0].plan(110) == ((12, 12, 12), True)


@pytest.mark.parametrize(("name", "arguments"), [("fractal", {"B": 3, "C": 2}), ("resnet", {"depth": 8})])
def test_a_backbone_takes_any_size_and_names_its_stages(name, arguments):
    model = kf.build(name, include_top=False, widths=(4, 6, 8), **arguments)
    stages = keras.Model(model.input, [model.get_layer(f"stage{i}").output for i in (1, 2, 3)])
    outputs = stages(pixels(2, 21, 40, 3), training=True)
    assert [output.shape[-1] for output in outputs] == [4, 6, 8]
    assert tuple(outputs[-1].shape[1:3]) == ((3, 5) if name == "fractal" else (6, 10))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_residual_placements_equal_the_papers_figures(placement):
    x = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype("float32")
    unit = kf.ResidualUnit(4, placement=placement, shortcut_scale=0.5)
    unit(x)
    parts = [layer for layer in (*perturb(unit).residual, *unit.merged) if layer.weights]
    w1, w2 = (layer for layer in parts if hasattr(layer, "kernel"))
    n1, n2 = (layer for layer in parts if hasattr(layer, "gamma"))
    relu = keras.ops.relu
    expected = {
        "original": lambda: relu(0.5 * x + n2(w2(relu(n1(w1(x)))))),
        "bn_after_add": lambda: relu(n2(0.5 * x + w2(relu(n1(w1(x)))))),
        "relu_before_add": lambda: 0.5 * x + relu(n2(w2(relu(n1(w1(x)))))),
        "relu_preactivation": lambda: 0.5 * x + n2(w2(relu(n1(w1(relu(x)))))),
        "full_preactivation": lambda: 0.5 * x + w2(relu(n2(w1(relu(n1(x)))))),
    }[placement]()
    np.testing.assert_allclose(numpy(unit(x)), numpy(expected), atol=1e-5)


def test_shortcuts():
    x = pixels(1, 5, 5, 2).astype("float32")
    padded = np.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, 2)])
    np.testing.assert_array_equal(numpy(kf.ResidualUnit(4, 2, shortcut="A", residual_scale=0)(x)), padded)
    assert not numpy(kf.ResidualUnit(2, shortcut=None, residual_scale=0)(x)).any()
    units = {kind: kf.ResidualUnit(2, shortcut=kind) for kind in "BC"}
    for unit in units.values():
        unit(x)
    assert [len(unit.trainable_weights) for unit in units.values()] == [6, 9]


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("fractal", {"B": 2, "C": 2, "widths": (4, 64), "stem": "pool"}), ("resnet", {"depth": 11, "shortcut": "C"})],
)
def test_inference_with_folded_batch_norm_equals_calling_each_layer(name, arguments, batch):
    model = perturb(kf.build(name, input_shape=(8, 8, 3), classifier_activation=None, seed=0, **arguments))
    x = pixels(batch, 8, 8, 3).astype("float32")
    np.testing.assert_allclose(numpy(model(x)), numpy(with_column(model, x, None)), rtol=1e-4, atol=1e-4)
