"""Finds the images that are one picture: saved again, resized, mirrored, or slightly turned, cropped or relit.

Coarse features propose a few neighbours for each image. A pair then counts only if, once aligned, its
details agree, and agree far better than with other images of the same look.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from keras_fractal.data.prefetch import chunks, prefetch

SIDE = 32
"""Of the grey thumbnails that are compared."""
# Look-alikes are represented by the neighbour of this rank, which is beyond most families of copies.
CROWD = 24
MAX_MISMATCH, MAX_SHARE_OF_CROWD = 0.2, 0.25
# Pairs are checked from the likeliest on, this many at a time, until hardly any is a copy.
ROUND, MIN_YIELD = 256, 0.05


class _Effort(NamedTuple):
    """How hard to look: the search's trees, their leaves and the neighbours taken; then the checks."""

    trees: int
    leaf: int
    neighbours: int
    min_rounds: int
    degrees: tuple[int, ...]


# A small set can afford the thorough search, and each copy weighs more in its score.
THOROUGH, QUICK, MAX_THOROUGH = _Effort(6, 512, 6, 16, (0, -10, 10, -20, 20)), _Effort(4, 200, 2, 0, (0,)), 10_000

_PLACES = np.arange(SIDE, dtype="float32") - (SIDE - 1) / 2
_Y, _X = np.meshgrid(_PLACES, _PLACES, indexing="ij")
# Turning a picture fills its corners, so only a disc is compared. Every other pixel of it is enough.
_DISC = np.flatnonzero((np.hypot(_Y, _X) < 13) & ((_Y + _X) % 2 == 0))


def join(count: int, pairs: np.ndarray) -> np.ndarray:
    """A group number for each of `count` images, which is the same along any chain of `pairs`."""
    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count))
    return connected_components(links, directed=False)[1]


def find_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Rows of two image numbers, and 1 if the second is mirrored. They link the copies of each picture."""
    effort = THOROUGH if len(thumbnails) <= MAX_THOROUGH else QUICK
    even, odd = _features(thumbnails)

    def compare(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mirrored = np.sum(odd[first] * odd[second], 1) < 0
        others = np.where(mirrored[:, None, None], thumbnails[second, :, ::-1], thumbnails[second])
        return _mismatch(thumbnails[first], others, effort.degrees), mirrored

    def check(pairs: np.ndarray) -> np.ndarray:
        mismatch, mirrored = compare(*pairs.T)
        near = np.flatnonzero(mismatch < MAX_MISMATCH)
        usual, _ = compare(pairs[near, 0], _look_alikes(even, odd, pairs[near, 0]))
        return np.column_stack([pairs, mirrored])[near[mismatch[near] < MAX_SHARE_OF_CROWD * usual]]

    found: list[np.ndarray] = []
    # The products are small, so our threads share the cores better than those of the matrix library.
    with threadpool_limits(1, "blas"):
        candidates = _candidates(even, odd, effort)
        for copies in prefetch(check, chunks(candidates, ROUND)):
            found.append(copies)
            if len(copies) < MIN_YIELD * ROUND and len(found) >= effort.min_rounds:
                break
    return np.concatenate(found)


def _features(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slow cosine waves under a round window: those that mirroring keeps, and those whose sign it changes."""
    window = np.maximum(1 - (np.hypot(_Y, _X) / 15) ** 2, 0)
    waves = np.array([(down, across) for down in range(9) for across in range(9) if 0 < np.hypot(down, across) <= 8])
    angles = np.pi * (np.arange(SIDE) + 0.5) / SIDE
    basis = np.stack([np.outer(np.cos(down * angles), np.cos(across * angles)) for down, across in waves])
    basis -= (basis * window).sum((1, 2), keepdims=True) / window.sum()
    # Slow waves are the strongest in any picture, and would drown the others.
    basis = (basis * window * np.hypot(*waves.T)[:, None, None]).reshape(len(waves), -1).astype("float32")
    rows = thumbnails.reshape(len(thumbnails), -1)
    features = np.concatenate([rows[i : i + 1024].astype("float32") @ basis.T for i in range(0, len(rows), 1024)])
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1
    odd = waves[:, 1] % 2 == 1
    return np.ascontiguousarray(features[:, ~odd]), np.ascontiguousarray(features[:, odd])


def _leaves(even: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Halves the images again and again along random directions, which seldom part two that are close."""
    leaves = [np.arange(len(even))]
    while len(leaves[0]) > size:
        one, other = even[rng.choice(len(even), 2)]
        places = even @ (one - other)
        ordered = (rows[np.argpartition(places[rows], len(rows) // 2)] for rows in leaves)
        leaves = [half for rows in ordered for half in (rows[len(rows) // 2 :], rows[: len(rows) // 2])]
    return leaves


def _similarity(even: np.ndarray, odd: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    similar = odd[rows] @ odd[columns].T
    np.abs(similar, out=similar)
    similar += even[rows] @ even[columns].T
    return similar


def _candidates(even: np.ndarray, odd: np.ndarray, effort: _Effort) -> np.ndarray:
    """Pairs of neighbours. First come those that are much closer to each other than to others in their leaf."""

    def search(tree: int) -> tuple[np.ndarray, np.ndarray]:
        pairs, ratios = [], []
        for leaf in _leaves(even, effort.leaf, np.random.default_rng(tree)):
            similar, places = _similarity(even, odd, leaf, leaf), np.arange(len(leaf))
            similar[places, places] = -2
            usual = np.min([similar[part::16].max(0, initial=-2) for part in range(3)], 0)
            for _ in range(effort.neighbours):
                best = similar.argmax(1)
                pairs.append(np.minimum(leaf, leaf[best]) * len(even) + np.maximum(leaf, leaf[best]))
                ratios.append((1 - similar[places, best]) / (1.001 - usual))
                similar[places, best] = -2
        return np.concatenate(pairs), np.concatenate(ratios)

    trees = range(effort.trees if len(even) > effort.leaf else 1)
    codes, ratios = map(np.concatenate, zip(*prefetch(search, trees), strict=True))
    codes, first = np.unique(codes[ratios < 1], return_index=True)
    pairs = np.column_stack(np.divmod(codes[np.argsort(ratios[ratios < 1][first])], len(even)))
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _look_alikes(even: np.ndarray, odd: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, an image that looks much like it but is too far down its neighbours to be a copy."""
    sample = np.arange(0, len(even), len(even) // 2048 + 1)
    rank = min(max(CROWD * len(sample) // len(even), 6), len(sample) * 2 // 3)
    return sample[np.argpartition(-_similarity(even, odd, rows, sample), rank, 1)[:, rank]]


def _blur(images: np.ndarray, width: float) -> np.ndarray:
    kernel = np.exp(-(((_PLACES - _PLACES[:, None]) / width) ** 2) / 2)
    kernel = np.where(kernel > 1e-6, kernel / kernel.sum(0), 0)  # Vanishingly small numbers are slow to multiply.
    return kernel.T @ (images.reshape(-1, SIDE) @ kernel).reshape(images.shape)


def _sample(images: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Each image at its own points, bilinearly."""
    y, x = (np.clip(values + (SIDE - 1) / 2, 0, SIDE - 1.001) for values in (y, x))
    top, left = np.floor(y), np.floor(x)
    corner = (top * SIDE + left).astype(int) + np.arange(len(images))[:, None] * SIDE**2
    a, b, c, d = (images.take(corner + step) for step in (0, 1, SIDE, SIDE + 1))
    upper, lower = a + (b - a) * (x - left), c + (d - c) * (x - left)
    return upper + (lower - upper) * (y - top)


def _standard(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centred = values - values.mean(1, keepdims=True)
    length = np.linalg.norm(centred, axis=1, keepdims=True) + 1e-3
    return centred / length, length


def _mismatch(first: np.ndarray, second: np.ndarray, degrees: tuple[int, ...]) -> np.ndarray:
    """One minus the correlation of the details, after Lucas and Kanade's alignment from the best of some turns."""
    grid = np.stack([_Y.flat[_DISC], _X.flat[_DISC], np.ones(len(_DISC), "float32")])
    turns = np.array([[[np.cos(a), np.sin(a), 0], [-np.sin(a), np.cos(a), 0]] for a in np.radians(degrees)], "float32")
    maps = np.tile(turns[0], (len(first), 1, 1))
    first, second = first.astype("float32"), second.astype("float32")
    for width, steps in ((2.0, 4), (0.8, 2)):
        fixed, moving = _blur(first, width), _blur(second, width)
        flat = fixed.reshape(len(fixed), SIDE**2)
        target, length = _standard(flat[:, _DISC])
        if width > 1 and len(turns) > 1:
            fits = [np.sum(_standard(_sample(moving, *(turn @ grid)))[0] * target, 1) for turn in turns]
            maps = turns[np.argmax(fits, 0)]
        slopes = np.stack([flat[:, _DISC + step] - flat[:, _DISC - step] for step in (SIDE, 1)], 1) / 2
        jacobian = (slopes[:, :, None] * grid).reshape(len(flat), 6, len(_DISC)) / length[:, None]
        jacobian -= jacobian.mean(2, keepdims=True)
        jacobian -= (jacobian @ target[..., None]) * target[:, None]
        inverse = np.linalg.inv(jacobian @ jacobian.swapaxes(1, 2) + 1e-3 * np.eye(6, dtype="float32"))
        for _ in range(steps):
            seen, _ = _standard(_sample(moving, *(maps @ grid).swapaxes(0, 1)))
            maps -= (inverse @ (jacobian @ seen[..., None])).reshape(-1, 2, 3)
    fixed, moving = (_blur(images, 0.6) - _blur(images, 1.2) for images in (first, second))
    details = fixed.reshape(len(fixed), SIDE**2)[:, _DISC], _sample(moving, *(maps @ grid).swapaxes(0, 1))
    # Squashed, a faint texture counts as much as the outline, which any two plain shirts share.
    one, other = (_standard(np.tanh(values))[0] for values in details)
    return 1 - np.sum(one * other, 1)
