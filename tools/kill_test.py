"""Kills a training run at random moments, and compares its end with that of a run left alone.

Usage: python -m tools.kill_test KILLS [flags of train ...]
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_fractal as kf


def main(kills: int, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "keras_fractal", "train", "--noexport", "--checkpoint_minutes=0", *flags]
        subprocess.run([*command, f"--run_dir={folder}/alone"], check=True, capture_output=True)
        alone, rng = kf.Run(f"{folder}/alone"), random.Random(0)
        checkpoint = Path(folder, "killed/checkpoints/latest.npz")
        for kill in range(1, kills + 1):
            started = time.time()
            with subprocess.Popen([*command, f"--run_dir={folder}/killed"], stderr=subprocess.PIPE, text=True) as run:
                while run.poll() is None and not (checkpoint.exists() and checkpoint.stat().st_mtime > started):
                    time.sleep(0.01)
                time.sleep(rng.uniform(0, 0.5 * alone.metrics["train_seconds"] / kills))
                if run.poll() is not None:
                    sys.exit(f"The run ended before kill {kill}. Give it more epochs.\n{run.communicate()[1]}")
                run.kill()
                print(f"Kill {kill}.", *(line for line in run.communicate()[1].splitlines() if "Resuming" in line))
        subprocess.run([*command, f"--run_dir={folder}/killed"], check=True, capture_output=True)
        killed = kf.Run(f"{folder}/killed")
        same = all(map(np.array_equal, alone.model.get_weights(), killed.model.get_weights()))
        same &= alone.folder.read_history() == killed.folder.read_history()
        print(f"After {kills} kills, the weights and the history are {'identical' if same else 'DIFFERENT'}.")
        sys.exit(not same)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
