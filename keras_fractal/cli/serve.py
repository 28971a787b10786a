"""Serve an export over TensorFlow Serving's REST API, with /classify and a page to try it.

Usage: keras-fractal serve --model_base_path=saved_models/NAME
"""

import dataclasses
from pathlib import Path

from keras_fractal.fields import Checked, setting


@dataclasses.dataclass(frozen=True)
class Flags(Checked):
    model_base_path: str = setting("The folder that holds the numbered versions.", required=True)
    model_name: str | None = setting("The name in the URL. Default: the folder's name.")
    rest_api_port: int = setting("The port.", 8501, range=(1, 65535))
    host: str = setting("The address to listen on. The server has no authentication.", "127.0.0.1", required=True)
    max_queue: int = setting("Requests that may wait or run; more get a 503.", 256, range=(1,))


def is_light(flags: Flags) -> bool:
    """Whether the command needs no TensorFlow."""
    from keras_fractal.runtime.manifest import needs_tensorflow

    return not needs_tensorflow(flags.model_base_path)


def run(flags: Flags) -> None:
    from keras_fractal.serving.app import serve

    base = Path(flags.model_base_path).expanduser()
    serve(base, flags.model_name or base.resolve().name, flags.host, flags.rest_api_port, flags.max_queue)
