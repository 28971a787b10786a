"""Opens and decodes the data as settings ask, and settles those settings that depend on the pixels."""

import dataclasses

import numpy as np

from keras_fractal.config import recipes
from keras_fractal.config.plan import Plan, Values
from keras_fractal.data import splitting
from keras_fractal.data.dataset import Dataset, load, read_for_training
from keras_fractal.data.decoding import Decoder
from keras_fractal.data.images import Images
from keras_fractal.data.opening import open_source
from keras_fractal.data.sources import Source
from keras_fractal.data.survey import Survey
from keras_fractal.data.view import View
from keras_fractal.errors import UsageError

# What the images are decoded for, which must not change once they have been.
FRAMING = ("image_size", "fit", "crop", "augment", "shift", "min_area")


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A plan and its divided data. For a new run, also the images as they were surveyed, and what to say of them."""

    plan: Plan
    source: Source
    survey: Survey | None = None
    notes: tuple[str, ...] = ()

    def load(self, channels: int | None, splits: tuple[str, ...] = ("train", "validation", "test")) -> Dataset:
        """Decodes the splits. Without `channels`, the images decide."""
        kept = {name: indices for name, indices in self.source.splits.items() if name in splits}
        images: Images | None = self.survey.images if self.survey else None
        source, for_crops = dataclasses.replace(self.source, splits=kept), self.plan.augment == "crop"
        return load(source, view_of(self.plan, channels or 3), for_crops, channels, images)


def open_data(values: Values) -> Source:
    """Lists the data."""
    values = recipes.DEFAULTS | values
    return open_source(values["data"], values["archives"], values["train_split"], values["folders"] == "literal")


def view_of(plan: Plan, channels: int) -> View:
    """What the model of a plan sees of a file."""
    decoder = Decoder(plan.bits, plan.background, plan.decoding == "viewer")
    return View((*plan.image_size, channels), plan.crop, plan.fit == "whole", decoder)


def prepare(given: Values, source: Source, channels: int | None, chosen: str = "") -> Prepared:
    """Reads every image, divides the source, and resolves the recipe for what was found. `chosen` joins the notes."""
    given = given | {"data": source.name}
    draft = recipes.resolve(given, source)  # Impossible settings are refused before any image is read.
    everything, view = np.arange(len(source.labels)), view_of(draft, channels or 3)
    images = read_for_training(source, everything, view, draft.augment == "crop", channels)
    found: Values = {name: given.get(name, value) for name, value in images.fitting(source.training).items()}
    images.switch(dataclasses.replace(view.decoder, **found))
    survey = Survey(images)
    divided = splitting.divide(
        survey.source, draft.val_fraction, draft.test_fraction, draft.train_examples, survey.groups
    )
    if (draft.keep != "last" or draft.patience) and "validation" not in divided.splits:
        raise UsageError("`keep` and `patience` choose by validation images. Raise `val_fraction`.")
    notes = survey.describe(divided) + [chosen] * bool(chosen)
    if found["bits"] < 16:
        notes.append(f"The 16-bit images use {found['bits']} bits, so {2 ** found['bits'] - 1:,} is white.")
    if found["background"] != 255:
        notes.append(f"Transparency shows the grey level {found['background']}, and not white.")
    if draft.mirror and "mirror" not in given:
        found["mirror"], why = survey.choose_mirroring(divided.splits["train"])
        notes.append(f"Mirroring is {'on' if found['mirror'] else 'off'}: {why}.")
    found |= {name: getattr(draft, name) for name in (*FRAMING, "val_fraction", "test_fraction")}
    return Prepared(recipes.resolve(given | found, divided), divided, survey, tuple(notes))
