"""A trainer without a run folder, and the arguments of its objective."""

import signal

import keras
import pytest

import keras_fractal as kf
from keras_fractal.layers import BatchNorm
from keras_fractal.training import start
from keras_fractal.training.objective import Batch
from keras_fractal.training.origin import Origin
from keras_fractal.training.trainer import Trainer
from tests.helpers import TINY


def make_trainer(data, frozen=False, **settings):
    given = kf.Settings(data=data, **TINY | settings)
    devices = start.open_devices(given)
    prepared = start.new_plan(given.for_plan())
    plan, dataset = prepared.plan, prepared.load(None)
    with devices.scope():
        model = Origin().build_model(plan, dataset)
    for layer in model._flatten_layers():
        if frozen and isinstance(layer, BatchNorm):
            layer.trainable = False
    return Trainer(model, plan, dataset, devices)


def fitted(data, **settings):
    trainer = make_trainer(data, **settings)
    trainer.fit()
    return trainer


def values_of(trainer):
    groups = trainer.objective.weights, trainer.objective.statistics
    return [[keras.ops.convert_to_tensor(variable.numpy()) for variable in group] for group in groups]


def batch_of(trainer, step=0, replica=0):
    """The first step's images, with the chances of `step` on `replica`."""
    batch = Batch(*trainer.batches.at(0), *trainer.objective.chances(step, replica))
    return keras.tree.map_structure(keras.ops.convert_to_tensor, batch)


def stopped(run_dir, **settings):
    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        kf.train(run_dir, callbacks=[stop], **settings)
