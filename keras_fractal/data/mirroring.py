"""Finds out from the images whether mirroring turns one class into another."""

import numpy as np

from keras_fractal.data.images import spaced

FILTERS, MOST_IMAGES = 24, 1500
# Standard errors. A set of many classes has many pairs, one of which would pass a lower bar by luck.
CLEAR = 4.0


def probe(thumbnails: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits a quick linear classifier, and shows it other images as they are and mirrored.

    Returns:
        For each pair of classes: whether it takes each, mirrored, for the other; and whether it still tells them apart.
    """
    classes = labels.max() + 1
    features = _features(thumbnails), _features(thumbnails[:, :, ::-1])
    mean, scale = features[0].mean(0), np.concatenate(features).std(0) + 1e-3
    plain, mirrored = ((values - mean) / scale for values in features)
    targets, folds = np.eye(classes, dtype="float32")[labels], np.unique(groups, return_inverse=True)[1] % 4
    scores = np.zeros((2, len(labels), classes), "float32")
    for fold in range(4):
        x, y = plain[folds != fold], targets[folds != fold]
        ridge = x.T @ x + (0.1 * len(x) + 10) * np.eye(x.shape[1], dtype="float32")
        weights = np.linalg.solve(ridge, x.T @ (y - targets.mean(0)))
        scores[:, folds == fold] = plain[folds == fold] @ weights, mirrored[folds == fold] @ weights
    (own, error), (mirrored_own, mirrored_error) = (_leads(values, labels) for values in scores)
    lead, mirrored_lead = own + own.T, mirrored_own + mirrored_own.T
    # A swap goes both ways. Boots that all point left look like anything else when they point right.
    both_ways = (mirrored_own < own / 2) & (mirrored_own < own / 2).T
    return (lead > CLEAR * error) & (mirrored_lead < -lead / 4) & both_ways, mirrored_lead > CLEAR * mirrored_error


def sample(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Enough of each class for `probe`."""
    classes = np.unique(labels[indices])
    most = max(MOST_IMAGES // len(classes), 20)
    return np.concatenate([spaced(indices[labels[indices] == label], most) for label in classes])


def _features(thumbnails: np.ndarray) -> np.ndarray:
    """A coarse picture, and how strongly random filters answer anywhere in it. Those find a shape wherever it is."""
    images = thumbnails.astype("float32")
    images -= images.mean((1, 2), keepdims=True)
    images /= images.std((1, 2), keepdims=True) + 4
    filters = np.random.default_rng(0).standard_normal((25, FILTERS), "float32")
    filters -= filters.mean(0)
    features = []
    for _ in range(2):
        windows = np.lib.stride_tricks.sliding_window_view(images, (5, 5), (1, 2))
        parts = []
        for chunk in np.array_split(windows, len(images) // 64 + 1):
            answers = filters.T @ chunk.reshape(len(chunk), -1, 25).swapaxes(1, 2)
            parts.append(np.concatenate([answers.max(2), answers.min(2), np.cbrt((answers**2 * answers).mean(2))], 1))
        features.append(np.concatenate(parts))
        images = (images[:, ::2, ::2] + images[:, 1::2, ::2] + images[:, ::2, 1::2] + images[:, 1::2, 1::2]) / 4
    return np.concatenate([*features, images.reshape(len(images), -1)], 1)


def _leads(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far the images of each class favour it over each other class, and the standard error of a pair's sum."""
    means, variances = np.zeros((2, scores.shape[1], scores.shape[1]))
    for label in range(scores.shape[1]):
        own = scores[labels == label]
        margins = own[:, label, None] - own
        means[label] = margins.mean(0) if len(own) else 0
        variances[label] = margins.var(0, ddof=1) / len(own) if len(own) > 2 else np.inf
    return means, np.sqrt(variances + variances.T)
