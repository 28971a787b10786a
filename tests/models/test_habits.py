"""What Keras users do with a model, for every family, and for one of Keras' own as the control."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_fractal as kf
from keras_fractal.models.calibration import norms_of
from keras_fractal.models.columns import column_numbers
from tests.helpers import ROOT, numpy, perturb, pixels

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
ENDS = {"input_shape": (32, 32, 3), "include_top": False, "pooling": "avg"}
IMAGES, LABELS = pixels(8, 32, 32, 3).astype("float32"), np.arange(8) % 3


@keras.saving.register_keras_serializable("tests")
class Own(layers.Layer):
    """It makes its parts in `build`, and passes `training` on."""

    def __init__(self, width, penalty=0.0, **kwargs):
        super().__init__(**kwargs)
        self.width, self.penalty = width, penalty

    def build(self, shape):
        self.conv = layers.Conv2D(self.width, 1, activity_regularizer=keras.regularizers.L2(self.penalty))
        self.norm = layers.BatchNormalization()
        self.conv.build(shape)
        self.norm.build(self.conv.compute_output_shape(shape))

    def call(self, x, training=None):
        return self.norm(self.conv(x), training=training)


def control():
    """The first block of MobileNet."""
    whole = keras.applications.MobileNet(weights=None, alpha=0.25, **ENDS)
    return keras.Model(whole.input, layers.GlobalAveragePooling2D()(whole.get_layer("conv_pw_1_relu").output))


FAMILIES = {
    "fractal": lambda: kf.build("fractal", B=2, C=2, widths=4, dropout=0.3, **ENDS),
    "block dropout": lambda: kf.build("fractal", B=1, C=1, widths=4, dropout=0.3, dropout_at="block", **ENDS),
    "residual units": lambda: kf.build("fractal", B=1, C=2, widths=4, unit=kf.ResidualUnit, **ENDS),
    "own units": lambda: kf.build("fractal", B=1, C=2, widths=4, unit=Own, dropout=0.3, **ENDS),
    "resnet": lambda: kf.build("resnet", depth=8, widths=4, **ENDS),
    "resnet v2": lambda: kf.build("resnet", depth=8, widths=4, version=2, **ENDS),
    "plain": lambda: kf.build("plain", depth=8, widths=4, **ENDS),
    "control": control,
}


@pytest.fixture(params=FAMILIES)
def backbone(request):
    return perturb(FAMILIES[request.param]())


def under_a_head(backbone):
    """With an operation that is no layer, a layer of two inputs, and names that the backbone has too."""
    images = keras.Input((32, 32, 3), name="normalize")
    features = backbone(images * 0.5)
    features = layers.Concatenate(name="pool")([features, layers.Dropout(0.1, name="stage1")(features)])
    return keras.Model(images, layers.Dense(3, "softmax", name="stem")(features))


def fit(model):
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=not ON_TENSORFLOW)
    return model.fit(IMAGES, LABELS, batch_size=2, epochs=3, verbose=0).history


def reloaded(model):
    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    np.testing.assert_allclose(numpy(loaded(IMAGES)), numpy(model(IMAGES)), atol=1e-6)
    return loaded


def trainable(model):
    return [weight.trainable for weight in model.weights]


def test_whatever_is_frozen_stays_so_through_a_file(backbone):
    whole, model = trainable(backbone), under_a_head(backbone)
    for layer in backbone.layers[: len(backbone.layers) // 2]:
        layer.trainable = False
    kf.freeze_batch_norm(backbone)
    assert trainable(reloaded(model)) == trainable(model)
    backbone.trainable = False
    assert not reloaded(backbone).trainable_weights
    loaded = reloaded(model)
    assert len(loaded.trainable_weights) == 2
    loaded.get_layer(backbone.name).trainable = True
    assert trainable(loaded) == [*whole, True, True]


def test_a_frozen_backbone_acts_as_at_inference(backbone):
    backbone.trainable, before = False, backbone.get_weights()
    np.testing.assert_allclose(numpy(backbone(IMAGES, training=True)), numpy(backbone(IMAGES)), rtol=1e-4, atol=1e-4)
    fit(model := under_a_head(backbone))
    with pytest.warns(match="frozen"):
        kf.calibrate(model, [IMAGES])
    np.testing.assert_equal(backbone.get_weights(), before)


def test_the_head_behind_a_frozen_backbone_is_in_training(backbone):
    backbone.trainable, images, norm = False, keras.Input((32, 32, 3)), layers.BatchNormalization()
    keras.Model(images, norm(backbone(images)))(IMAGES, training=True)
    assert norm.moving_mean.numpy().any()


def test_statistics_move_in_training_unless_batch_norm_is_frozen(backbone):
    def means():
        return [norm.moving_mean.numpy() for norm in norms_of(backbone)]

    before, model = means(), under_a_head(backbone)
    fit(model)
    after = means()
    assert not any(map(np.array_equal, before, after))
    assert kf.freeze_batch_norm(model) == len(after) > 0
    fit(model)
    np.testing.assert_equal(means(), after)
    assert model.trainable_weights[:-2]


def test_calibration_reaches_every_batch_norm_and_every_column(backbone):
    model = under_a_head(backbone)
    before = [norm.moving_mean.numpy() for norm in norms_of(model)]
    copies = [kf.extract_column(model, column) for column in column_numbers(model)]
    for each in (model, *copies):
        kf.calibrate(each, [IMAGES])
    assert not any(np.array_equal(old, norm.moving_mean) for old, norm in zip(before, norms_of(model), strict=True))
    for column, copy in enumerate(copies, 1):
        np.testing.assert_allclose(numpy(kf.extract_column(model, column)(IMAGES)), numpy(reloaded(copy)(IMAGES)), 0.02)


def test_the_cost_of_a_nested_backbone_is_its_own_plus_the_heads(backbone):
    alone, head = kf.cost(backbone), 2 * backbone.output_shape[1] * 3
    assert alone.parameters == sum(np.prod(weight.shape) for weight in backbone.trainable_weights)
    backbone.trainable = False
    nested = kf.cost(under_a_head(backbone))
    assert (nested.parameters, nested.multiply_adds) == (alone.parameters + head + 3, alone.multiply_adds + head)
    with pytest.raises(ValueError, match=r"`column` must|Only a FractalNet"):
        kf.cost(backbone, column=7)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="a SavedModel needs TensorFlow")
@pytest.mark.usefixtures("png_only")
def test_a_nested_backbone_exports(backbone):
    model = under_a_head(backbone)
    folder = kf.export(model, "export")
    networks = {f"column_{column}": kf.extract_column(model, column) for column in column_numbers(model)[:1]}
    for signature, network in (networks | {"serving_default": model}).items():
        answers = kf.load(folder, signature).function(IMAGES.astype("uint8"))
        np.testing.assert_allclose(answers, numpy(network(IMAGES)), atol=1e-4)


@pytest.mark.parametrize(("units", "activation"), [(3, None), (1, None), (1, "sigmoid")])
def test_any_kind_of_head_folds_to_probabilities(units, activation):
    model = keras.Sequential([keras.Input((32, 32, 3)), FAMILIES["fractal"](), layers.Dense(units, activation)])
    raw = numpy(model(IMAGES))
    second = raw if activation else 1 / (1 + np.exp(-raw))
    expected = np.hstack([1 - second, second]) if units == 1 else np.exp(raw) / np.exp(raw).sum(1, keepdims=True)
    np.testing.assert_allclose(numpy(kf.fold(model)(IMAGES)), expected, atol=1e-5)


def test_calibration_gives_the_statistics_of_the_batch():
    model = keras.Sequential([keras.Input((32, 32, 3)), layers.BatchNormalization()])
    kf.calibrate(model, [IMAGES])
    np.testing.assert_allclose(model.get_weights()[2:], [IMAGES.mean((0, 1, 2)), IMAGES.var((0, 1, 2))], 1e-3)


def test_a_units_activity_penalty_joins_the_loss():
    losses = []
    for penalty in (0.0, 1e-3):
        keras.utils.set_random_seed(0)
        ends = {"input_shape": (32, 32, 3), "local_drop": 0, "global_drop": 0}
        model = kf.build("fractal", B=1, C=2, widths=4, unit=lambda width, p=penalty: Own(width, p), **ends)
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
        losses.append(model.train_on_batch(IMAGES, LABELS))
    model(IMAGES)
    assert losses[1] - losses[0] == pytest.approx(float(sum(model.losses)), rel=0.5)
    assert losses[1] > losses[0] + 1


@pytest.mark.parametrize("name", ["whole", "block", "unit", "nested"])
def test_frozen_files_of_the_first_release_load(name):
    folder = ROOT / "tests/formats/1/frozen"
    model, expected = keras.saving.load_model(folder / f"{name}.keras"), np.load(folder / "expected.npz")
    np.testing.assert_allclose(numpy(model(expected["images"])), expected[name], atol=1e-5)
    assert len(model.trainable_weights) == expected[f"{name}_trainable"]
    if name != "nested":
        column = kf.extract_column(model, 1)(expected["images"])
        np.testing.assert_allclose(numpy(column), expected[f"{name}_column"], atol=1e-5)


def test_channels_first_is_refused_by_name():
    with pytest.raises(ValueError, match="channels last"):
        kf.build("resnet", input_shape=(3, 32, 32))
    keras.config.set_image_data_format("channels_first")
    try:
        for make in (kf.build, lambda: kf.ResidualUnit(4)(keras.Input((4, 8, 8)))):
            with pytest.raises(ValueError, match="channels last"):
                make()
    finally:
        keras.config.set_image_data_format("channels_last")


def test_a_subnetwork_is_what_is_left():
    model = perturb(kf.build("fractal", B=1, C=2, widths=4, include_top=False, local_drop=0.3))
    shallow, first, second = (model.get_layer(f"block1_column{c}_row{r}") for c, r in ((1, 2), (2, 1), (2, 2)))
    assert set(kf.list_units(model)) == {shallow.name, first.name, second.name}
    before, x = model.get_weights(), model.get_layer("normalize")(IMAGES)
    left = {shallow.name: numpy(second(first(x))), first.name: numpy(shallow(x))}
    for name, expected in left.items():
        np.testing.assert_allclose(numpy(kf.subnetwork(model, name)(IMAGES)), expected, atol=1e-4)
    means = {round(float(numpy(kf.subnetwork(model, seed=seed)(IMAGES)).mean()), 3) for seed in range(14)}
    assert means == {round(float(value.mean()), 3) for value in (*left.values(), numpy(model(IMAGES)))}
    np.testing.assert_equal(model.get_weights(), before)
    with pytest.raises(ValueError, match="No path is left"):
        kf.subnetwork(model, list(left))


def test_a_resnet_without_a_unit_keeps_its_shortcut():
    model = perturb(kf.build("resnet", depth=8, widths=4))
    lesioned = numpy(kf.subnetwork(model, "stage1_unit1")(IMAGES))
    for weight in model.get_layer("stage1_unit1").trainable_weights:
        weight.assign(0 * weight)
    np.testing.assert_allclose(lesioned, numpy(model(IMAGES)), atol=1e-5)
