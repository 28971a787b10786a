"""What all pictures share."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from keras_fractal.errors import check_choice
from keras_fractal.files import replacing

STYLE: Any = {
    # Users' names stay text, dollar signs included.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


@contextlib.contextmanager
def canvas(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure of that many inches, and then saves it in the format of the path's ending."""
    check_choice(
        "the picture's file ending",
        path.suffix.lower(),
        [f".{kind}" for kind in FigureCanvasBase.get_supported_filetypes()],
    )
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            figure.savefig(partial, dpi=110)
