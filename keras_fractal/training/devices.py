"""The devices of a run: which they are, how they compute, and how several machines agree."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_fractal.errors import UsageError
from keras_fractal.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Devices:
    """What is in effect.

    Attributes:
        strategy: The replicas.
        kind: "GPU" or "CPU".
        xla: Whether each replica's forward and backward pass is compiled.
        dtype: The precision of the computation. Weights are always float32.
    """

    strategy: tf.distribute.Strategy
    kind: str
    xla: bool
    dtype: str

    @classmethod
    def open(cls, settings: Settings) -> "Devices":
        """Sets up the devices. It must come before any other use of TensorFlow that needs a say in them."""
        if settings.virtual_devices:
            _split_cpu(settings.virtual_devices)
        gpus = tf.config.get_visible_devices("GPU")
        local = settings.virtual_devices or len(gpus)
        name = settings.strategy
        if name == "auto":
            name = "multi_worker" if os.environ.get("TF_CONFIG") else "mirrored" if local > 1 else "single"
        if name == "multi_worker":
            strategy = _multi_worker()
        elif name == "mirrored":
            strategy = _mirrored("GPU" if gpus else "CPU")
        else:
            strategy = tf.distribute.get_strategy()
        dtype = _fastest_dtype(gpus) if settings.precision == "auto" else settings.precision.removeprefix("mixed_")
        devices = cls(strategy, "GPU" if gpus else "CPU", bool(gpus) if settings.xla is None else settings.xla, dtype)
        return dataclasses.replace(devices, dtype=devices.from_chief(dtype.encode).decode())

    @property
    def replicas(self) -> int:
        """The number of devices on all machines."""
        return self.strategy.num_replicas_in_sync

    @property
    def policy(self) -> str:
        """Keras' name for the precision."""
        return self.dtype if self.dtype == "float32" else f"mixed_{self.dtype}"

    @property
    def local_replicas(self) -> list[int]:
        """The numbers of this machine's replicas."""
        numbers: list[int] = []
        self.strategy.experimental_distribute_values_from_function(
            lambda context: numbers.append(context.replica_id_in_sync_group)
        )
        return numbers

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the run folder."""
        return 0 in self.local_replicas

    @property
    def on_one_machine(self) -> bool:
        """Whether this process has every replica."""
        return len(self.local_replicas) == self.replicas

    def from_chief(self, function: Callable[[], bytes]) -> bytes:
        """Calls `function` on the chief, and gives every worker its result or its `UsageError`."""
        if self.on_one_machine:
            return function()
        message = b""
        if self.is_chief:
            try:
                message = b"+" + function()
            except (UsageError, OSError) as error:
                message = b"-" + str(error).encode(errors="backslashreplace")
        length = int(self._broadcast(np.array([len(message)]))[0])
        message = self._broadcast(np.frombuffer(message.ljust(length + -length % 8, b"\0"), "int64")).tobytes()[:length]
        if message[:1] == b"-":
            raise UsageError(message[1:].decode())
        return message[1:]

    def _broadcast(self, numbers: np.ndarray) -> np.ndarray:
        shares = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(numbers * (context.replica_id_in_sync_group == 0))
        )
        return self.strategy.reduce("sum", shares, None).numpy()


def _split_cpu(count: int) -> None:
    try:
        tf.config.set_visible_devices([], "GPU")
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    except RuntimeError as error:
        raise UsageError("`virtual_devices` must be set before TensorFlow's first operation in a process.") from error


# Two strategies in one process would give their collective operations the same keys.
@functools.cache
def _mirrored(kind: str) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices(kind))


@functools.cache
def _multi_worker() -> tf.distribute.Strategy:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][config["task"]["index"]]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(
            "Several workers need the variable TF_CONFIG, such as "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return tf.distribute.MultiWorkerMirroredStrategy()


def _fastest_dtype(gpus: list[tf.config.PhysicalDevice]) -> str:
    if gpus:
        generation = min(
            tf.config.experimental.get_device_details(gpu).get("compute_capability", (0,))[0] for gpu in gpus
        )
        return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return "bfloat16" if {"avx512_bf16", "amx_bf16"} & set(flags) else "float32"
