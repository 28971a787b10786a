"""Looks at all the images before a run begins: which are copies, whether to mirror them, and what to tell the user."""

import dataclasses
import re
from collections.abc import Hashable, Iterable

import numpy as np

from keras_fractal.data import copies, mirroring
from keras_fractal.data.images import Images
from keras_fractal.data.sources import Source
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError, counted

# Below this side, different pictures can be as alike as copies. Only identical ones count.
MIN_SIDE = 16
# Roboflow names the variants of p7.jpg as p7_jpg.rf.<hash>.jpg, however much it has changed them.
VARIANT = re.compile(r"([^/]+)\.rf\.[0-9a-f]{8,}\.\w+$")


def link_copies(parts: list[tuple[Images, np.ndarray]]) -> np.ndarray:
    """`copies.find_pairs` for some images of each part in a row, with those whose pixels are identical."""
    thumbnails = np.concatenate([images.thumbnails(indices, copies.SIDE) for images, indices in parts])
    places = [(images, index) for images, indices in parts for index in indices.tolist()]
    # Equal sums are cheap to find, and rare. The pixels then decide.
    words = thumbnails.reshape(len(thumbnails), -1).view("uint64")
    sums = words @ (np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype="uint64") | np.uint64(1))
    _, inverse, counts = np.unique(sums, return_inverse=True, return_counts=True)
    twins = np.flatnonzero(counts[inverse] > 1)
    same = twins[_links(hash(places[i][0][places[i][1]].tobytes()) for i in twins)]
    large = np.concatenate([images.sizes[indices].min(1) >= MIN_SIDE for images, indices in parts])
    large[same[:, 1]] = False
    pairs = [np.column_stack([same, np.zeros(len(same), int)])]
    if len(distinct := np.flatnonzero(large)) > 2:
        near = copies.find_pairs(thumbnails if large.all() else thumbnails[distinct])
        pairs.append(np.column_stack([distinct[near[:, :2]], near[:, 2]]))
    return np.concatenate(pairs)


class Survey:
    """What the decoded `images` of a source are like.

    Attributes:
        source: The source, without the images that cannot be read.
        pictures: A number for each image, which it shares with its copies.
        groups: The same, but also shared within each group that the source names.
        conflicts: Pairs of images that are one picture in two classes.
    """

    def __init__(self, images: Images) -> None:
        whole, count = images.source, len(images.source.labels)
        splits = {name: images.readable(indices) for name, indices in whole.splits.items()}
        self.images, self.source = images, dataclasses.replace(whole, splits=splits)
        if lost := set(whole.labels[whole.training]) - set(whole.labels[self.source.training]):
            raise UsageError(f"No training image of the class {whole.class_names[min(lost)]!r} can be read.")
        self._check_variety()
        self.indices = images.readable(np.arange(count))
        found = link_copies([(images, self.indices)])
        pairs, labels = self.indices[found[:, :2]], whole.labels
        # The mirror image of a left turn is rightly in another class.
        self.conflicts = pairs[(labels[pairs[:, 0]] != labels[pairs[:, 1]]) & (found[:, 2] == 0)]
        matches = (".rf." in key and VARIANT.search(key) for key in whole.keys)
        variants = _links(match and (match[1], labels[i]) for i, match in enumerate(matches))
        self.pictures = copies.join(count, np.concatenate([pairs, variants]))
        self.groups = copies.join(count, np.concatenate([pairs, variants, _links(whole.groups)]))

    def _check_variety(self) -> None:
        view, training = View((32, 32, 3), whole=True), self.source.training
        first = view.of_array(self.images[training[0]])
        if all(np.array_equal(first, view.of_array(self.images[index])) for index in training[1:]):
            raise UsageError(
                f"All the training images look the same once decoded, so there is nothing to learn. "
                f"Open one, such as {self.source.identities[training[0]]}, and check how it was saved."
            )

    def choose_mirroring(self, training: np.ndarray) -> tuple[bool, str]:
        """Whether the `training` images may be mirrored, and why."""
        names, chosen = self.source.class_names, mirroring.sample(training, self.source.labels)
        thumbnails = self.images.thumbnails(chosen, copies.SIDE)
        swapped, kept = mirroring.probe(thumbnails, self.source.labels[chosen], self.groups[chosen])
        if swapped.any():
            one, other = np.argwhere(swapped)[0]
            return False, f"it would turn {names[one]!r} into {names[other]!r}"
        # The probe is weak. Where it cannot tell classes apart, their names may still give a warning.
        glyphs = all((len(name) == 1 and name.isascii()) or name.isdigit() for name in names)
        sided = any(re.search(r"(?<![a-z])(left|right)(?![a-z])", name.lower()) for name in names)
        if (glyphs or sided) and not (kept | np.eye(len(kept), dtype=bool)).all():
            return False, "the classes are named like characters or sides, and the images do not show it to be safe"
        return True, "no class turns into another"

    def list_copies(self, divided: Source) -> list[list[dict[str, str | None]]]:
        """For each picture that has copies: the file, the class and the split of each."""
        split_of = {index: name for name, indices in divided.splits.items() for index in indices.tolist()}
        families: dict[int, list[dict[str, str | None]]] = {}
        for index in np.flatnonzero(np.bincount(self.pictures)[self.pictures] > 1).tolist():
            label = divided.class_names[divided.labels[index]]
            member = {"image": divided.identities[index], "label": label, "split": split_of.get(index)}
            families.setdefault(self.pictures[index], []).append(member)
        return list(families.values())

    def describe(self, divided: Source) -> list[str]:
        """A few lines on the classes, the splits, the sizes, the copies and what was left out."""
        source, names = self.source, self.source.class_names
        counts = np.bincount(source.labels[self.indices], minlength=len(names))
        classes = [f"{names[label]} ({counts[label]:,})" for label in np.argsort(-counts, kind="stable")]
        splits = [
            f"{name} {len(divided.splits[name]):,}"
            for name in ("train", "validation", "test")
            if name in divided.splits
        ]
        sizes = self.images.sizes[self.indices]
        smallest, largest = ("{}x{}".format(*sizes[pick(sizes.prod(1))]) for pick in (np.argmin, np.argmax))
        lines = [
            f"Found {len(self.indices):,} images in {len(names):,} classes: "
            f"{', '.join(classes if len(classes) <= 10 else [*classes[:5], '...', *classes[-3:]])}.",
            f"Splits: {', '.join(splits)}. Sizes: {smallest if smallest == largest else f'{smallest} to {largest}'}.",
        ]
        if repeats := len(self.indices) - len(np.unique(self.pictures[self.indices])):
            lines.append(f"Copies: {repeats:,}. No split that was made here parts a copy from its original.")
        for name, indices in divided.splits.items():
            if divided.copied is not None and (count := int(np.isin(indices, divided.copied).sum())):
                lines.append(f"Your {name} split has {counted(count, 'image')} with a copy or a group in training.")
        for one, other in self.conflicts[:5]:
            both = [f"{source.identities[i]} ({names[source.labels[i]]})" for i in (one, other)]
            lines.append(f"One picture is in two classes: {both[0]} and {both[1]}.")
        if len(self.conflicts) > 5:
            lines.append(f"So are {len(self.conflicts) - 5:,} more. copies.json in the run folder lists all copies.")
        unread = [f"{counted(len(self.images.skipped), 'file')} that cannot be read"] if self.images.skipped else []
        return lines + [f"Left out: {part}." for part in [*source.left_out, *unread]]


def _links(names: Iterable[Hashable]) -> np.ndarray:
    """Pairs that tie each place to the first with the same name. An empty name ties nothing."""
    first: dict[Hashable, int] = {}
    pairs = [(first[name], i) for i, name in enumerate(names) if name and first.setdefault(name, i) != i]
    return np.array(pairs, int).reshape(-1, 2)
