"""Trains on a folder for some steps, with a twin, with our network through `fit`, or with `train`, and exits.

Usage: python -m tools.benchmark.steps stock|fit|train MODEL FOLDER STEPS POLICY
"""

import sys
import tempfile

import keras

import keras_fractal as kf
from tools.benchmark import twins

TWINS = {"fractal": twins.fractal, "resnet20": lambda: twins.resnet(20), "resnet110": lambda: twins.resnet(110)}


class Stop(keras.callbacks.Callback):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        if batch + 1 == self.steps:
            sys.exit()


def main(side: str, name: str, folder: str, steps: str, policy: str) -> None:
    stop = Stop(int(steps))
    if side == "train":
        with tempfile.TemporaryDirectory() as run:
            settings = {"recipe": "paper", "batch_size": 100, "precision": policy}
            settings |= twins.LIKE_TWIN if name == "fractal" else {}
            kf.train(run, export=False, callbacks=[stop], data=folder, model=name, **settings)
    else:
        keras.config.set_dtype_policy(policy)
        model = kf.build(name) if side == "fit" else TWINS[name]()
        model.compile(keras.optimizers.SGD(0.02, 0.9), "sparse_categorical_crossentropy")
        images = keras.utils.image_dataset_from_directory(folder, image_size=(32, 32), batch_size=100)
        model.fit(images, callbacks=[stop], verbose=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
