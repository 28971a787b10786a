"""Usage: python -m tools.benchmark [--work=fractal,resnet20,...] [--precision=float32] [--peer=NAME=COMMAND]"""

import functools
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from keras_fractal.cli import flags
from keras_fractal.errors import check_choice
from tools.benchmark import commands, formats, inference, training
from tools.benchmark.race import Flags

WORKS: dict[str, Callable[[Flags], None]] = {
    **{name: functools.partial(training.training, name, w) for name, w in (training.WORKS | training.WIDE).items()},
    **{work.__name__: work for work in (training.pipeline, training.deep)},
    **{work.__name__: work for work in (inference.predict, inference.export, inference.anytime, formats.formats)},
    **{work.__name__: work for work in (commands.commands, commands.start, commands.memory, commands.trial)},
}


def _processor() -> str:
    """Its name, and the instructions that the figures depend on."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name, *_ = *re.findall(r"model name\s*: (.*)", text), platform.machine()
    instructions = [word for word in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if word in text.split()]
    return f"{name} ({' '.join(instructions)}; oneDNN may use {os.environ.get('ONEDNN_MAX_CPU_ISA', 'all')})"


def main() -> None:
    given = flags.parse(Flags, sys.argv[1:])
    for work in given.work.split(","):
        check_choice("work", work, WORKS)
    cores, gpus = os.process_cpu_count(), len(tf.config.get_visible_devices("GPU"))
    print(f"{_processor()}, {cores} cores, {gpus} GPUs; TensorFlow {tf.__version__}, Keras {keras.__version__}")
    for work in given.work.split(","):
        WORKS[work](given)
        keras.backend.clear_session()


if __name__ == "__main__":
    main()
