"""What a command starts with: its devices, its plan, its images and its run folder."""

import glob
from pathlib import Path

import keras

from keras_fractal.config import recipes
from keras_fractal.config.network import make_plan, model_name
from keras_fractal.config.plan import Plan, Values
from keras_fractal.config.settings import Hardware
from keras_fractal.data.dataset import Dataset, load
from keras_fractal.data.sources import Source
from keras_fractal.errors import UsageError, check_choice
from keras_fractal.models.pretrained import is_timm
from keras_fractal.runs.folder import RunFolder
from keras_fractal.runs.formats import Identity, refuse
from keras_fractal.training.devices import Devices
from keras_fractal.training.origin import Origin


def open_devices(wanted: Hardware) -> Devices:
    """Sets up the devices. It must come before any other use of TensorFlow that needs a say in them."""
    check_choice("KERAS_BACKEND", keras.backend.backend(), ("tensorflow", "jax"))
    if keras.backend.backend() == "tensorflow":
        from keras_fractal.training.tf_devices import TensorFlowDevices

        return TensorFlowDevices.open(wanted)
    import jax

    if wanted.strategy not in (None, "auto", "single") or wanted.virtual_devices or wanted.xla is False:
        raise UsageError("JAX trains on one device, with XLA. For other settings, set KERAS_BACKEND=tensorflow.")
    kind = jax.default_backend().upper()
    return Devices(kind, xla=True, fastest_dtype="float32" if kind == "CPU" else "bfloat16")


def default_folder(given: Values, suffix: str = "") -> Path:
    """runs/<data>-<model>."""
    data = Path((recipes.DEFAULTS | given)["data"]).expanduser().resolve().name
    weights = given.get("weights", "")
    if weights and not is_timm(weights) and not suffix:
        # The earlier run, which names the model, may have moved since this one began.
        for config in sorted(Path("runs").glob(f"{glob.escape(data)}-*/config.json")):
            plan = RunFolder(config.parent).read_config().plan
            if (plan.weights, f"{data}-{plan.model}") == (weights, config.parent.name):
                return config.parent
    return Path(f"runs/{data}-{model_name(Origin.find(weights).inherit(given))}{suffix}")


def new_plan(given: Values) -> tuple[Plan, Source]:
    """The recipe's plan and its divided data. A longer version of an earlier run has that run's plan."""
    origin = Origin.find(given.get("weights", ""))
    if origin.run and origin.is_lengthened_by(given):
        values, source = recipes.open_data(origin.run.plan.values() | given)
        if source.fingerprint() == origin.run.config.data_fingerprint:
            return make_plan(values), source
    values, source = recipes.open_data(origin.inherit(given))
    return recipes.resolve(values, source), source


def stored_plan(stored: Identity, given: Values, what: str, mend: str = "") -> tuple[Plan, Source]:
    """The plan that was stored, which no recipe touches, and its divided data. Refuses other settings or data."""
    differences, first = stored.plan.differences(given), stored.plan.weights
    if given.get("weights") and first not in ("", "imagenet") and not Path(first).expanduser().exists():
        differences.pop("weights", None)  # They have moved, and this is their new place.
    refuse(what, differences.values(), mend)
    if "data" not in given and Path(stored.plan.data).is_absolute() and not Path(stored.plan.data).exists():
        raise UsageError(f"The data is no longer in {stored.plan.data}. Pass its new place as `data`.")
    values, source = recipes.open_data(stored.plan.values() | given)
    # The network keeps its stored spelling: `--dropout=0,0` may have been given for `--dropout=0`.
    plan = make_plan(values | dict(stored.plan.network))
    stored.check_data(Identity(plan, source.fingerprint()), what)
    return plan, source


def load_dataset(plan: Plan, source: Source, channels: int | None) -> Dataset:
    """Decodes the images as a plan needs them. Without `channels`, the images decide."""
    return load(source, plan.image_size, plan.crop, plan.augment == "crop", channels)
