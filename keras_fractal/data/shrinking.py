"""Smaller images for the early epochs, which then take less time."""

import numpy as np


def shrink(images: np.ndarray, scale: float) -> np.ndarray:
    """A batch with about `scale` times the height and the width, as float32."""
    down, across = (_averaging(side, max(round(side * scale), 1)) for side in images.shape[1:3])
    return np.einsum("yh,nhwc,xw->nyxc", down, images.astype("float32"), across, optimize=True)


def _averaging(old: int, new: int) -> np.ndarray:
    """For each new pixel, the share of it that each old pixel covers."""
    return np.repeat(np.eye(old, dtype="float32"), new, 0).reshape(new, old, old).mean(1)
