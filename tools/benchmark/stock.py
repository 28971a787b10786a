"""What a user of stock Keras would write for `predict`, `evaluate` and `export`.

Usage: python -m tools.benchmark.stock COMMAND PATH MODEL.keras ...
"""

import os
import sys

import keras
import numpy as np

from tools.benchmark.twins import untuned


def main(command: str, path: str, *files: str) -> None:
    for i, model in enumerate(map(keras.saving.load_model, files)):
        if command == "export":
            model.export(f"{path}/{i}")
        elif os.path.isfile(path):
            print(model(np.asarray(keras.utils.load_img(path), "float32")[None]))
        else:
            images = keras.utils.image_dataset_from_directory(path, image_size=(32, 32), batch_size=128, shuffle=False)
            if command == "predict":
                print(*model.predict(untuned(images), verbose=0).argmax(1), sep="\n")
            else:
                model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
                print(model.evaluate(untuned(images), verbose=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
