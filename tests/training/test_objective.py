"""The objective and the loop, which `make test` runs on both backends."""

import keras
import numpy as np
import pytest
from scipy.special import log_softmax

import keras_fractal as kf
from tests.helpers import numpy
from tests.trainers import batch_of, fitted, make_trainer, values_of


def test_the_loss_is_the_smoothed_cross_entropy_of_the_sampled_column(shapes):
    trainer = make_trainer(shapes, global_drop=1.0, label_smoothing=0.2)
    columns = set()
    for step in range(14):
        batch = batch_of(trainer, step)
        (column,) = np.flatnonzero(numpy(trainer.objective.sampler.sample(batch.draws)[0]).any((0, 1))) + 1
        stock = kf.extract_column(trainer.model, int(column))
        logs = np.log(numpy(stock(numpy(batch.images), training=True)))
        expected = -(0.8 * logs[np.arange(16), np.asarray(batch.labels)] + 0.2 * logs.mean(1)).mean()
        assert float(trainer.objective(*values_of(trainer), batch)[0]) == pytest.approx(expected, rel=1e-4)
        columns.add(column)
    assert columns == {1, 2}


@pytest.mark.parametrize("column", [1, 2, None])
def test_the_model_trains_the_sub_network_that_it_is_asked_for(shapes, column):
    trainer = make_trainer(shapes, local_drop=0.0, global_drop=0.0)
    images, objective = batch_of(trainer).images, trainer.objective
    reference = kf.extract_column(trainer.model, column) if column else trainer.model
    expected = np.log(numpy(reference(numpy(images), training=True)))
    logits = numpy(objective.forward(images, objective.sampler.path(column)))
    np.testing.assert_allclose(log_softmax(logits, 1), expected, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["muon", "adam", "sgd"])
def test_weight_decay_moves_a_dead_branch_only_by_plain_decay(shapes, optimizer):
    settings = {"local_drop": (1.0, 0.0), "global_drop": 0.0, "weight_decay": 0.01, "batch_size": 96, "epochs": 1}
    trainer = make_trainer(
        shapes, optimizer=optimizer, learning_rate=0.1, recipe="paper", schedule="linear", **settings
    )
    dead, live = (trainer.model.get_layer(f"block1_column{column}_row2") for column in (1, 2))
    before = [[numpy(weight) for weight in layer.trainable_weights] for layer in (dead, live)]
    trainer.fit()
    for weight, old in zip(dead.trainable_weights, before[0], strict=True):
        np.testing.assert_allclose(numpy(weight), old * (1 - 0.1 * 0.01 * (optimizer == "sgd")), rtol=1e-6)
    assert np.abs(numpy(live.trainable_weights[0]) - before[1][0]).max() > 1e-3


def test_keep_best_ends_with_the_weights_of_the_best_epoch(shapes):
    trainer, seen = make_trainer(shapes, C=1, epochs=6, keep="best", val_fraction=0.3), []

    def watch(epoch, logs):
        seen.append((logs["val_accuracy"], epoch, [numpy(weight) for weight in trainer.model.trainable_weights]))
        if epoch == 1:  # From here on, each image gets the wrong label.
            trainer.dataset.train.labels[:] = (trainer.dataset.train.labels + 1) % 3

    trainer.fit([keras.callbacks.LambdaCallback(on_epoch_end=watch)])
    trainer.finish()
    accuracy, _, weights = max(seen, key=lambda entry: entry[:2])
    assert accuracy > seen[-1][0]
    for kept, expected in zip(trainer.model.trainable_weights, weights, strict=True):
        np.testing.assert_array_equal(numpy(kept), expected)


def test_several_steps_in_a_call_equal_single_steps(shapes):
    one, several = (fitted(shapes, epochs=1, dropout=0.2, val_fraction=0, steps_per_call=n) for n in (1, 4))
    assert one.progress.history == several.progress.history
    np.testing.assert_equal(one.model.get_weights(), several.model.get_weights())


def test_float16_scales_the_loss_and_not_the_update(shapes):
    settings = {"C": 1, "optimizer": "sgd", "weight_decay": 0.01, "epochs": 1, "val_fraction": 0}
    half, exact = (fitted(shapes, precision=precision, **settings) for precision in ("float16", "float32"))
    np.testing.assert_allclose(half.model.get_weights()[0], exact.model.get_weights()[0], atol=0.02)


def test_the_early_epochs_train_on_the_means_of_the_pixels(shapes):
    settings = {"scales": (0.5, 0.75, 1), "epochs": 4, "augment": "none", "batch_size": 48}
    trainer = make_trainer(shapes, **settings)
    per_epoch = trainer.batches.per_epoch
    fed = [trainer.feed.load(range(step, step + 1))[0].images[0] for step in range(0, trainer.steps, per_epoch)]
    assert [images.shape[1:3] for images in fed] == [(6, 6), (9, 9), (12, 12), (12, 12)]
    np.testing.assert_allclose(fed[0], trainer.batches.at(0)[0].reshape(48, 6, 2, 6, 2, 3).mean((2, 4)), atol=1e-3)
    trainer.fit()
    assert trainer.progress.history[-1]["loss"] < 0.9 * trainer.progress.history[0]["loss"]
    cut_short = make_trainer(shapes, steps=per_epoch, **settings)
    assert cut_short.feed.load(range(1))[0].images.shape[2:4] == (12, 12)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="TensorFlow's graphs")
def test_a_short_run_is_the_same_without_the_passes_over_its_graphs(shapes, monkeypatch):
    settings = {"epochs": 1, "dropout": 0.2, "optimizer": "sgd"}
    hurried = fitted(shapes, **settings)
    monkeypatch.setattr("keras_fractal.training.trainer.SHORT_RUN", 0)
    optimised = fitted(shapes, **settings)
    assert type(hurried.take_steps) is not type(optimised.take_steps)
    for one, other in zip(hurried.model.get_weights(), optimised.model.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)
