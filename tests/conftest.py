import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_GCE_CHECK"] = "true"
# The models are tiny, so tracing and compiling take most of the time.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, on cores that other tests need.

import keras_fractal as kf  # Before TensorFlow, which reads the switch for oneDNN once.

# isort: split
import keras
import pytest

from tests.helpers import TINY, write_shapes

gc.set_threshold(100_000)  # As the command line does.

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("download"):
        # The default for photographs would fetch weights, or find them in the developer's cache.
        for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(tmp_path / ".hub")}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    # `clear_session` collects garbage, and would visit all that earlier tests have left in TensorFlow's caches.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder of 12x12 images in three classes, without splits."""
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A finished run on `shapes`, with its export in `export` beside it. Tests leave both unchanged."""
    root = tmp_path_factory.mktemp("trained")
    kf.train(root / "run", export_dir=root / "export", data=shapes, **TINY | {"epochs": 6, "val_fraction": 0.2})
    return kf.Run(root / "run")


@pytest.fixture(scope="session")
def exported(trained):
    return trained.folder.path.parent / "export" / "1"


@pytest.fixture
def png_only(monkeypatch):
    """For tests that export and send no files: the full decoder's graph is most of a tiny export's time."""
    monkeypatch.setattr("keras_fractal.exporting.codecs.decode", lambda file, decoder: tf.io.decode_png(file, 3))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, output and errors."""
    from keras_fractal.cli.main import dispatch

    def run(*arguments):
        capsys.readouterr()
        return dispatch([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
