"""`train` with the caller's own model, loss, optimizer, augmentation and callbacks."""

import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import keras_fractal as kf
from keras_fractal.data.mixing import mix
from keras_fractal.training.optimizers import Schedule
from tests.helpers import CLASSES, TINY, Unit, assert_same_weights, numpy, pixels, write_shapes
from tests.trainers import batch_of, make_trainer, values_of

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def small(units=3, activation=None, penalty=0.0):
    keras.utils.set_random_seed(0)
    body = [layers.Rescaling(1 / 64), layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()]
    head = layers.Dense(units, activation, kernel_regularizer=keras.regularizers.L2(penalty))
    return keras.Sequential([keras.Input((12, 12, 3)), *body, layers.GlobalAveragePooling2D(), head])


def stop_at(step):
    steps = iter(range(1, 999))
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: next(steps) == step and signal.raise_signal(signal.SIGTERM)
    )


def test_an_own_model_takes_the_steps_that_fit_takes(shapes):
    def objects():
        loss = keras.losses.CategoricalFocalCrossentropy(from_logits=True)
        return {"optimizer": keras.optimizers.RMSprop(0.01, use_ema=True), "loss": loss}

    settings = {"epochs": 3, "batch_size": 96, "augment": "none", "mirror": False, "export": False}
    kf.train("run", data=shapes, model=(ours := small(penalty=0.1)), **objects(), **settings)
    run, stock = kf.Run("run"), small(penalty=0.1)
    split = run.images(split="train")
    stock.compile(**objects())
    history = stock.fit(next(split.batches(96)), np.eye(3)[split.labels], 96, 3, verbose=0).history
    assert [row["loss"] for row in run.folder.read_history()] == pytest.approx(history["loss"], rel=1e-3)
    np.testing.assert_allclose(ours.get_weights()[-2], stock.get_weights()[-2], atol=1e-3)
    assert_same_weights(ours, run.model)
    kf.train("run", data=shapes, model=(again := small(penalty=0.1)), **objects(), **settings)
    assert_same_weights(again, run.model)


@pytest.mark.parametrize("kind", ["layer", "function"])
def test_own_objects_resume_exactly_and_others_are_refused(shapes, kind):
    def arguments():
        augment = layers.RandomBrightness(0.2) if kind == "layer" else lambda x, rng: x * rng.uniform(0.8, 1)
        model = small(activation="softmax")
        model.compile(keras.optimizers.Adam(0.05, amsgrad=True), "sparse_categorical_crossentropy")
        return {"model": model, "augment": augment, "data": shapes, "epochs": 3, "mixup": 0.2, "export": False}

    kf.train("alone", **arguments())
    with pytest.raises(SystemExit):
        kf.train("run", callbacks=[stop_at(4)], **arguments())
    with pytest.raises(ValueError, match="your own model was Sequential"):
        kf.train("run")
    with pytest.raises(ValueError, match="your own optimizer was Adam"):
        kf.train("run", optimizer=keras.optimizers.SGD(), **arguments())
    if kind == "layer":
        with pytest.raises(ValueError, match="your own augment was RandomBrightness"):
            kf.train("run", **arguments() | {"augment": layers.RandomBrightness(0.5)})
    kf.train("run", **arguments())
    kf.train("plain", **arguments() | {"augment": "none"})
    run, alone, plain = (kf.Run(name) for name in ("run", "alone", "plain"))
    assert_same_weights(run.model, alone.model)
    assert run.folder.read_history() == alone.folder.read_history() != plain.folder.read_history()


@pytest.mark.skipif(not ON_TENSORFLOW, reason="several devices and a SavedModel need TensorFlow")
@pytest.mark.usefixtures("png_only")
def test_a_nested_fractal_trains_on_two_replicas_and_is_reported_and_exported():
    write_shapes(Path("two"), classes=CLASSES[:2])
    write_shapes(Path("swapped"), 2, CLASSES[1::-1], seed=1)
    backbone = kf.build("fractal", B=1, C=2, widths=8, include_top=False, pooling="avg", input_shape=(12, 12, 3))
    backbone.get_layer("block1_column2_row1").trainable = False
    before = backbone.get_layer("block1_column2_row1").get_weights()
    model = keras.Sequential([keras.Input((12, 12, 3)), backbone, layers.Dense(1, "sigmoid")])
    settings = {"loss": "binary_crossentropy", "learning_rate": 0.05, "epochs": 6, "strategy": "mirrored"}
    metrics = kf.train("run", data="two", model=model, metrics=["AUC"], **settings)
    assert kf.Run("run").folder.read_history()[-1]["val_auc"] > 0.9
    assert (metrics["devices"]["count"], list(metrics["columns"])) == (2, ["1", "2"])
    assert metrics["accuracy"] > 0.85
    assert_same_weights(model, kf.Run("run").model)
    np.testing.assert_equal(backbone.get_layer("block1_column2_row1").get_weights(), before)
    assert kf.load("saved_models/run").predict(f"two/{CLASSES[1]}/0.png")["label"] == CLASSES[1]
    assert "Its heat map" in Path(kf.Run("run").evaluate("swapped", report="page.html")["report"]).read_text()


@pytest.mark.parametrize("kind", ["plateau", "scheduler"])
def test_a_callback_sets_the_rate_and_the_run_still_resumes(shapes, kind):
    def callback():
        if kind == "plateau":
            return keras.callbacks.ReduceLROnPlateau("val_accuracy", factor=0.5, patience=2, min_delta=99)
        return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch == 3 else rate)

    settings = TINY | {"data": shapes, "C": 1, "epochs": 5, "learning_rate": 0.04, "export": False}
    with pytest.raises(SystemExit):
        kf.train("run", callbacks=[callback(), stop_at(13 if kind == "plateau" else 20)], **settings)
    kf.train("run", callbacks=[callback()], **settings)
    rates = [row["learning_rate"] for row in kf.Run("run").folder.read_history()]
    assert rates == pytest.approx([0.04, 0.04, 0.04, 0.02, 0.02])
    kf.train("longer", weights="run", epochs=6, learning_rate=0.01, export=False)
    assert kf.Run("longer").folder.read_history()[-1]["learning_rate"] == 0.01


def test_an_optimizers_own_schedule_is_followed(shapes):
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.PiecewiseConstantDecay([3], [0.1, 0.01]))
    kf.train("run", data=shapes, model=small(), optimizer=optimizer, epochs=2, batch_size=32, export=False)
    assert [row["learning_rate"] for row in kf.Run("run").folder.read_history()] == pytest.approx([0.1, 0.01])


def test_the_cosine_schedule_is_keras_own():
    stock = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert list(map(Schedule("cosine", 0.1, 10), range(10))) == pytest.approx(
        [float(stock(i)) for i in range(10)], 1e-4
    )


@pytest.mark.parametrize("alphas", [(1.0, 0.0), (0.0, 1.0)])
def test_a_mixed_image_has_its_share_of_each(alphas):
    images = np.stack([np.zeros((9, 7, 1)), np.ones((9, 7, 1))])
    for seed in range(5):
        mixed, share = mix(images, *alphas, np.random.default_rng(seed))
        assert mixed.mean((1, 2, 3)) == pytest.approx([1 - share, share])
        assert (set(np.unique(mixed)) <= {0, 1}) == bool(alphas[1])


def test_a_mixed_batch_has_its_share_of_each_labels_loss(shapes):
    trainer = make_trainer(shapes, C=1, cutmix=1.0)
    batch = batch_of(trainer)

    def loss(**changes):
        return float(numpy(trainer.objective(*values_of(trainer), batch._replace(**changes))[0]))

    assert loss(share=0.7) == pytest.approx(0.7 * loss() + 0.3 * loss(labels=keras.ops.flip(batch.labels)), 1e-5)


def test_the_command_line_builds_residual_units(cli, shapes):
    assert (
        cli("train", f"--data={shapes}", "--unit=residual", "--B=1", "--C=2", "--widths=4", "--epochs=2", "--noexport")[
            0
        ]
        == 0
    )
    (folder,) = Path("runs").iterdir()
    assert isinstance(kf.Run(folder).model.get_layer("block1_column1_row2").steps[0], kf.ResidualUnit)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"model": small(4)}, "tells 4 classes apart, but the data has 3"),
        (lambda: {"model": small(), "C": 2}, "no argument `C`"),
        (lambda: {"model": small(), "image_size": 8}, "`image_size` follows from"),
        (lambda: {"model": kf.build("resnet", include_top=False)}, "include_top"),
        (lambda: {"model": small(), "augment": lambda x: pixels(1, 2)}, "must keep a batch's shape"),
        (lambda: {"optimizer": "custom"}, "the object itself"),
    ],
)
def test_a_misfit_is_named(shapes, settings, message):
    with pytest.raises(ValueError, match=message):
        kf.train("run", data=shapes, **settings())


def test_a_backbone_called_outside_training_keeps_its_statistics(shapes):
    backbone = kf.build("resnet", depth=8, widths=4, include_top=False, pooling="avg")
    images, before = keras.Input((12, 12, 3)), [weight.numpy() for weight in backbone.non_trainable_weights]
    model = keras.Model(images, layers.Dense(3)(backbone(images, training=False)))
    kf.train("run", data=shapes, model=model, epochs=1, export=False)
    np.testing.assert_equal([weight.numpy() for weight in backbone.non_trainable_weights], before)


def test_a_model_that_keras_cannot_load_is_not_called_damaged(shapes):
    model = keras.Sequential([keras.Input((12, 12, 3)), layers.Lambda(lambda x: x / 2), small()])
    kf.train("run", data=shapes, model=model, epochs=1, export=False)
    with pytest.raises(ValueError, match=r"Keras cannot rebuild .*Lambda"):
        kf.load("run")
    model = keras.Sequential([keras.Input((12, 12, 3)), Unit(3), small()])
    model.save("run/model.keras")
    with pytest.raises(ValueError, match=r"Keras cannot rebuild .*'Unit'"):
        kf.load("run")
