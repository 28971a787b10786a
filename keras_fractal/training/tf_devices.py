"""TensorFlow's devices: which they are, how they compute, and how several machines agree."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import signal
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_fractal.config.settings import Hardware
from keras_fractal.errors import UsageError
from keras_fractal.layers.processor import has_bfloat16
from keras_fractal.training.devices import Devices
from keras_fractal.training.objective import Objective
from keras_fractal.training.signals import handling_signals
from keras_fractal.training.tf_step import TensorFlowStep

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorFlowDevices(Devices):
    """The replicas of a `strategy`."""

    strategy: tf.distribute.Strategy

    @classmethod
    def open(cls, wanted: Hardware) -> "TensorFlowDevices":
        """Sets up the devices."""
        if wanted.virtual_devices:
            _split_cpu(wanted.virtual_devices)
        gpus = tf.config.get_visible_devices("GPU")
        kind, name = "GPU" if gpus else "CPU", wanted.strategy or "auto"
        if name == "multi_worker" or (name == "auto" and os.environ.get("TF_CONFIG")):
            strategy = _multi_worker(nccl=_are_cuda(gpus))
        elif name == "mirrored" or (name == "auto" and (wanted.virtual_devices or len(gpus)) > 1):
            strategy = _mirrored(kind)
        else:
            strategy = tf.distribute.get_strategy()
        local: list[int] = []
        strategy.experimental_distribute_values_from_function(lambda at: local.append(at.replica_id_in_sync_group))
        xla = _are_cuda(gpus) if wanted.xla is None else wanted.xla
        return cls(kind, xla, _fastest_dtype(gpus), strategy.num_replicas_in_sync, tuple(local), strategy=strategy)

    def scope(self) -> contextlib.AbstractContextManager:
        return self.strategy.scope()

    def make_step(self, objective: Objective, optimizer: keras.optimizers.Optimizer) -> TensorFlowStep:
        return TensorFlowStep(objective, optimizer, self.strategy, self.xla)

    def compile(self, model: keras.Model, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def local(images: tf.Tensor) -> tf.Tensor:
            # A function for each replica: a shared one would capture the first replica's variables.
            return tf.function(function, jit_compile=True, autograph=False)(images) if self.xla else function(images)

        def spread(images: tf.Tensor) -> tf.Tensor:
            strategy, shares = self.strategy, tf.split(images, self.replicas)
            own = strategy.experimental_distribute_values_from_function(lambda at: shares[at.replica_id_in_sync_group])
            return strategy.gather(strategy.run(local, (own,)), 0)

        return tf.function(spread, autograph=False)

    def from_chief(self, function: Callable[[], bytes]) -> bytes:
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
def _multi_worker(nccl: bool) -> tf.distribute.Strategy:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][config["task"]["index"]]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(
            "Several workers need the variable TF_CONFIG, such as "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    ways = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=ways.NCCL if nccl else ways.AUTO)
    logger.warning("Waiting for all workers to start: %s", json.dumps(config["cluster"]))
    # Python's handler could not run during this wait. TensorFlow also sets one of its own, which ignores SIGTERM.
    with handling_signals(signal.SIG_DFL):
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def _generations(gpus: list[tf.config.PhysicalDevice]) -> list[int]:
    """Each GPU's major compute capability, or 0 for one that is not NVIDIA's."""
    return [tf.config.experimental.get_device_details(gpu).get("compute_capability", (0,))[0] for gpu in gpus]


def _are_cuda(gpus: list[tf.config.PhysicalDevice]) -> bool:
    """Whether XLA and NCCL are there. Apple's GPUs have neither."""
    return min(_generations(gpus), default=0) > 0


def _fastest_dtype(gpus: list[tf.config.PhysicalDevice]) -> str:
    if gpus:
        generation = min(_generations(gpus))
        return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    return "bfloat16" if has_bfloat16() else "float32"
