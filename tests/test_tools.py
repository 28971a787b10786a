import itertools
import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_fractal as kf
from tests.helpers import numpy, perturb, pixels, write_shapes
from tools import gpu_queue
from tools.benchmark import race, training, twins
from tools.experiments.__main__ import EXPERIMENTS, perform
from tools.experiments.lab import Lab, Scale


@pytest.mark.parametrize(
    ("twin", "name", "arguments"),
    [
        (lambda: twins.fractal(3, (4, 8)), "fractal", {"widths": (4, 8), "B": 2}),
        (lambda: twins.resnet(14), "resnet", {"depth": 14}),
        (lambda: twins.preactivation_resnet(11), "resnet", {"depth": 11, "version": 2}),
    ],
)
def test_a_twin_has_the_weights_of_our_network(twin, name, arguments):
    stock, ours = (sorted(tuple(w.shape) for w in m.trainable_weights) for m in (twin(), kf.build(name, **arguments)))
    assert stock == ours


def test_live_work_is_a_column_on_global_steps():
    model = kf.build("fractal", B=2, C=3, widths=(4, 8), global_drop=1.0, seed=0)
    mean = np.mean([kf.cost(model, column).multiply_adds for column in (1, 2, 3)])
    assert training.live_multiply_adds(model) == pytest.approx(mean, rel=0.05)


def test_a_report_drops_the_first_round(capsys):
    assert race.report("t", {"a": [99, 1, 2, 3], "b": [0.1, 4, 5, 9]}) == {"a": 2, "b": 5}
    assert capsys.readouterr().out.split()[-1] == "2.50x"


def test_experiments_write_their_data_and_figures_and_share_runs(tmp_path):
    tiny = {"B": 1, "widths": (4,)}
    scale = Scale((8,), (8,), 2, 2, {"fractal": tiny, "regularisation": tiny | {"C": 2}})
    given = {"data": write_shapes(tmp_path / "data", 10, size=8), "epochs": 1, "batch_size": 8, "precision": "float32"}
    lab = Lab(tmp_path / "out", scale, given)
    for name in EXPERIMENTS:
        assert Image.open(perform(name, lab)).width > 1000
    data = {name: json.loads((lab.folder / f"{name}.json").read_bytes()) for name in EXPERIMENTS}
    assert len(list((lab.folder / "runs").iterdir())) == 2 + 3 + 4 + 2
    columns = kf.Run(lab.folder / "runs" / "fractal-C2").metrics["columns"]
    assert data["depth"]["extracted column"] == pytest.approx([100 - 100 * a for a in columns.values()], abs=0.01)
    assert [len(values) for values in data["responses"].values()] == [7, 7]
    assert len({tuple(norms) for norms in data["identity"]["gradient_norms"].values()}) == 3


def test_dropping_all_other_columns_trains_a_plain_network():
    model = perturb(kf.build("fractal", B=2, C=3, widths=(4, 4), local_drop=(1, 1, 0), global_drop=0, dropout=0))
    x = pixels(64, 32, 32, 3).astype("float32")
    plain = kf.extract_column(model, 3)
    np.testing.assert_allclose(numpy(model(x, training=True)), numpy(plain(x, training=True)), atol=1e-4)


def test_the_queue_stops_in_time_and_carries_on_from_its_records_alone(tmp_path, monkeypatch, capsys):
    data = write_shapes(tmp_path / "data", 20, size=8)
    monkeypatch.setattr(gpu_queue, "DECAYS", (0.0, 0.5))
    monkeypatch.setattr(gpu_queue, "LADDER", (1,))
    # A clock that moves on by a minute whenever the queue reads it.
    monkeypatch.setattr(gpu_queue, "time", types.SimpleNamespace(monotonic=itertools.count(0, 60).__next__))
    command, work = [f"--data={data}", "--rehearse"], Path("runs/queue/rehearsal")
    gpu_queue.main([*command, "--minutes=2"])
    assert "The time is up, at screen-tied-0." in capsys.readouterr().out
    assert (work / "screen-tied-0/checkpoints/latest.npz").exists()
    gpu_queue.main(command)
    printed = capsys.readouterr().out
    records = {path.stem: json.loads(path.read_bytes()) for path in (work / "records").iterdir()}
    screens = [record for name, record in records.items() if name.startswith("screen")]
    assert (len(screens), len(records)) == (3, 7)
    assert not any("accuracy" in screen["scores"] for screen in screens)
    final = records["fractalnet20"]["settings"]
    chosen = records[f"screen-{final['paths']}-{final['weight_decay']:g}"]
    assert gpu_queue._merit(chosen) >= max(map(gpu_queue._merit, screens)) - gpu_queue.MARGIN
    assert str(tmp_path) not in json.dumps(records)
    for name in records:
        shutil.rmtree(work / name)
    gpu_queue.main([*command, "--minutes=0"])
    assert capsys.readouterr().out == printed
    gpu_queue.main([*command, "--only=resnets"])
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["resnet20", "resnet56", "Finished"]
    monkeypatch.setattr(gpu_queue, "SCREEN_EPOCHS", 3)
    with pytest.raises(ValueError, match="is of other settings"):
        gpu_queue.main(command)
    with pytest.raises(ValueError, match="must be all of it"):
        gpu_queue.main([f"--data={data}"])


@pytest.mark.parametrize(("other", "wins"), [(0.89, False), (0.904, False), (0.906, True)])
def test_a_screen_must_beat_the_recipe_by_more_than_chance(other, wins):
    screens = [{"scores": {"validation": {"accuracy": a, "columns": {"1": 0.5, "2": a}}}} for a in (0.9, other)]
    assert gpu_queue._winner(screens) is screens[wins]
