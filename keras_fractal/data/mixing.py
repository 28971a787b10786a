"""MixUp (Zhang et al., arXiv 1710.09412) and CutMix (Yun et al., arXiv 1905.04899)."""

import numpy as np


def mix(images: np.ndarray, mixup: float, cutmix: float, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Mixes each image with the one at its place in the reversed batch. Also returns the share that it keeps.

    `mixup` and `cutmix` are the parameters of a Beta distribution. If neither is 0, each takes half of the batches.
    """
    images, cuts = images.astype("float32"), cutmix and (not mixup or rng.random() < 0.5)
    alpha = cutmix if cuts else mixup
    share = rng.beta(alpha, alpha)
    share = max(share, 1 - share)  # An image's own label stays the main one.
    if not cuts:
        return share * images + (1 - share) * images[::-1], share
    sides = np.array(images.shape[1:3])
    box = np.round(sides * np.sqrt(1 - share)).astype(int)
    top, left = rng.integers(sides - box + 1)
    window = np.s_[:, top : top + box[0], left : left + box[1]]
    images[window] = images[window][::-1].copy()
    return images, float(1 - box.prod() / sides.prod())
