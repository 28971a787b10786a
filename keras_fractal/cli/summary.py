"""Show a network's depth, parameters and multiply-adds, and draw a FractalNet.

Usage: keras-fractal summary [--model=NAME] [--B=5 --C=3 ...] [--plot=FILE]
"""

import dataclasses
import json
from pathlib import Path

from keras_fractal.config.settings import Network
from keras_fractal.errors import UsageError
from keras_fractal.fields import setting


@dataclasses.dataclass(frozen=True)
class Flags(Network):
    image_size: int | None = setting(
        "The side of the images. Default: 32, or 224 for ImageNet's networks.", range=(1, 4096)
    )
    channels: int = setting("The channels of the images.", 3, range=(1,))
    classes: int | None = setting("Default: 10, or 1000 for ImageNet's networks.")
    plot: str | None = setting(
        "Draw the fractal, with sampled local and global paths, to this file.", bare="fractal.png"
    )
    seed: int = setting("Seed of the sampled paths.", 0, range=(0, 2**31 - 1))
    json: bool = setting("Print JSON.", False)


def run(flags: Flags) -> None:
    from keras_fractal.config.network import arguments, describe, model_name
    from keras_fractal.models.columns import column_numbers
    from keras_fractal.models.cost import cost
    from keras_fractal.models.fractal import Fractal
    from keras_fractal.models.registry import build
    from keras_fractal.plots.diagram import plot_fractal

    given = flags.given()
    network = describe(given)
    if flags.plot and not isinstance(network, Fractal):
        raise UsageError("--plot draws FractalNets only.")
    side = flags.image_size or (224 if network.imagenet else 32)
    model = build(
        model_name(given), input_shape=(side, side, flags.channels), classes=flags.classes, **arguments(given)
    )
    full, columns = cost(model), {str(column): cost(model, column) for column in column_numbers(model)}
    if flags.json:
        print(json.dumps(vars(full) | {"columns": {name: vars(size) for name, size in columns.items()}}))
    else:
        title = f"{model.name}, {side}x{side}x{flags.channels}, {model.output_shape[-1]} classes"
        print(f"{title:<40}{'depth':>6}{'parameters':>14}{'multiply-adds':>17}")
        for name, size in [*((f"column {name}", size) for name, size in columns.items()), ("full network", full)]:
            print(f"{name:<40}{size.depth:>6}{size.parameters:>14,}{size.multiply_adds:>17,}")
    if flags.plot and isinstance(network, Fractal):
        path = Path(flags.plot).expanduser()
        plot_fractal(network.sample_paths(flags.seed), path, network.pool == "before_join", network.last_pool)
