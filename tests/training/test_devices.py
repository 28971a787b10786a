"""Two virtual CPU devices, and two workers on loopback."""

import json
import signal
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import keras_fractal as kf
from keras_fractal.errors import UsageError
from keras_fractal.evaluation.predictions import Scorer
from keras_fractal.training import tf_devices
from keras_fractal.training.start import open_devices
from tests.helpers import TINY, finish, free_port, pixels, start, wait_for
from tests.trainers import batch_of, fitted, make_trainer, values_of

SGD = {"optimizer": "sgd", "weight_decay": 0.01, "epochs": 1, "val_fraction": 0}


def assert_identical_replicas(trainer):
    for variable in [*trainer.model.weights, *trainer.optimizer.variables]:
        np.testing.assert_array_equal(*trainer.devices.strategy.experimental_local_results(variable.value))


@pytest.fixture(scope="module")
def single(shapes):
    """An epoch on one device, with the batch statistics held fixed."""
    return fitted(shapes, frozen=True, batch_size=15, **SGD)


@pytest.mark.parametrize("steps_per_call", [1, 3])
def test_two_devices_make_the_update_of_one_from_an_uneven_batch(shapes, single, steps_per_call):
    two = fitted(shapes, frozen=True, batch_size=15, strategy="mirrored", steps_per_call=steps_per_call, **SGD)
    assert two.devices.replicas == 2
    for ours, theirs in zip(two.model.get_weights(), single.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert two.progress.history == [pytest.approx(single.progress.history[0], rel=1e-4)]
    assert_identical_replicas(two)


def test_xla_compiles_each_replica_and_keeps_its_conditions(shapes):
    two = fitted(shapes, strategy="mirrored", xla=True, dropout=0.2, epochs=2)
    assert two.progress.history[1]["loss"] < two.progress.history[0]["loss"]
    assert_identical_replicas(two)
    arguments = two.feed.load(range(1)), np.zeros(1, "float32"), np.float32(0)
    operations = two.step.traced.get_concrete_function(*arguments).graph.get_operations()
    compiled = [op for op in operations if "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")]
    assert [op.device[-5:] for op in compiled] == ["CPU:0", "CPU:1"] * 2  # The passes, and the updates.
    assert not [op for op in operations if op.type in ("If", "StatelessIf", "Sqrt")]
    assert not [op for op in operations if op.type.startswith("Conv2D")]
    arguments = tf.nest.map_structure(tf.constant, [*values_of(two), batch_of(two), 1.0])
    program = two.step.replica_pass.experimental_get_compiler_ir(*arguments)("optimized_hlo")
    assert program.count(" conditional(") >= 3


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_on_a_gpu_xla_computes_dead_branches_and_takes_the_same_steps(shapes, monkeypatch, optimizer):
    settings = SGD | {"optimizer": optimizer, "batch_size": 32, "strategy": "mirrored"}
    plain = fitted(shapes, **settings)
    monkeypatch.setattr("keras_fractal.layers.kernels.on_tensorflow_cpu", lambda: False)
    compiled = fitted(shapes, xla=True, **settings)
    for ours, theirs in zip(compiled.model.get_weights(), plain.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert_identical_replicas(compiled)
    arguments = compiled.feed.load(range(1)), np.zeros(1, "float32"), np.float32(0)
    graph = compiled.step.traced.get_concrete_function(*arguments).graph.as_graph_def()
    assert not {node.op for function in graph.library.function for node in function.node_def} & {"If", "StatelessIf"}


def test_two_devices_take_the_tied_steps_of_one(shapes):
    settings = SGD | {"frozen": True, "batch_size": 31, "distill": 0.5}
    one, two = fitted(shapes, **settings), fitted(shapes, strategy="mirrored", xla=True, **settings)
    for ours, theirs in zip(two.model.get_weights(), one.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("details", "xla", "dtype"),
    [({"compute_capability": (9, 0)}, True, "bfloat16"), ({"device_name": "METAL"}, False, "float32")],
)
def test_only_cuda_gets_xla_and_nccl(monkeypatch, details, xla, dtype):
    asked = []
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: details)
    monkeypatch.setattr(tf_devices, "_multi_worker", tf_devices._multi_worker.__wrapped__)
    monkeypatch.setattr(
        tf.distribute,
        "MultiWorkerMirroredStrategy",
        lambda communication_options: asked.append(communication_options) or tf.distribute.get_strategy(),
    )
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 0}}')
    devices = open_devices(kf.Settings())
    assert (devices.xla, devices.fastest_dtype, asked[0].implementation.name == "NCCL") == (xla, dtype, xla)


@pytest.mark.parametrize(("visible", "lines"), [(None, 1), ("0", 1), ("", 0), ("-1", 0)])
def test_an_unused_card_gets_one_line_unless_the_cpu_was_chosen(monkeypatch, caplog, visible, lines):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    open_devices(kf.Settings())
    assert ['-e ".[gpu]"' in message for message in caplog.messages] == [True] * lines


@pytest.mark.usefixtures("png_only")
def test_the_export_is_checked_on_the_cpu_and_its_failure_costs_no_score(shapes, monkeypatch):
    def refuse(*arguments):
        raise UsageError(f"Checked on {context.context().device_name}.")

    with monkeypatch.context() as patch:
        patch.setattr("keras_fractal.exporting.publish.check", refuse)
        with pytest.raises(UsageError, match=r"CPU.*\nThe model and its scores are safe in run"):
            kf.train("run", data=shapes, **TINY | {"C": 1, "epochs": 1})
    scores = kf.Run("run").metrics
    assert (scores["examples"], "saved_model" in scores) == (12, False)
    assert kf.train("run") == scores | {"saved_model": "saved_models/run/1"}


def test_replicas_share_the_sub_network_but_not_the_dropout(shapes):
    trainer, patterns = make_trainer(shapes, dropout=0.5), set()
    for step in range(6):
        passes = [trainer.step.replica_pass(*values_of(trainer), batch_of(trainer, step, i), 1.0) for i in (0, 1)]
        live = [tuple(gradient.numpy().any() for gradient in result[2]) for result in passes]
        assert live[0] == live[1]
        assert not np.allclose(passes[0][1], passes[1][1])
        patterns.add(live[0])
    assert len(patterns) > 1


def test_under_xla_each_seed_has_its_own_dropout_masks(shapes):
    trainers = [make_trainer(shapes, C=1, dropout=0.5, xla=True, seed=seed) for seed in (0, 1, 2, 2**30)]
    first, losses = trainers[0], set()
    for trainer in trainers:
        batch = batch_of(first)._replace(seeds=batch_of(trainer).seeds)
        losses.add(float(first.step.replica_pass(*values_of(first), batch, 1.0)[0]))
    assert len(losses) == len(trainers)


def test_statistics_come_from_both_replicas(shapes):
    settings = SGD | {"C": 1, "learning_rate": 0.0}
    means = [
        fitted(shapes, strategy=name, **settings).objective.statistics[0].numpy() for name in ("single", "mirrored")
    ]
    assert means[0].any()
    np.testing.assert_allclose(*means, atol=1e-5)


def test_float16_skips_a_step_that_overflows_on_one_replica(shapes):
    trainer = make_trainer(shapes, strategy="mirrored", precision="mixed_float16", steps_per_call=2, **SGD)
    scale, plain = trainer.step.optimizer.dynamic_scale, trainer.step.replica_pass
    doomed = trainer.feed.load(range(2, 3))[1].images[0]

    def overflowing(*arguments):
        loss, logits, gradients, statistics = plain(*arguments)
        fault = tf.where(tf.reduce_all(arguments[2].images == doomed), np.inf, 0.0)
        return loss, logits, [gradients[0] + fault, *gradients[1:]], statistics

    trainer.step.replica_pass = overflowing
    scale.assign(1024)
    before = trainer.model.trainable_weights[0].numpy()
    assert trainer.fit()
    assert (scale.numpy(), trainer.optimizer.iterations.numpy()) == (512, trainer.steps - 1)
    assert not np.array_equal(before, trainer.model.trainable_weights[0].numpy())
    assert_identical_replicas(trainer)


def test_evaluation_counts_every_image_once(trained):
    devices = open_devices(kf.Settings(strategy="mirrored"))
    with devices.scope():
        scorer = Scorer(kf.Run(trained.folder.path).model, devices.compile, devices.replicas, live=True)
    for count in (1, 3, scorer.batch_size + 1):
        images = pixels(count, 12, 12, 3)
        full = scorer.probabilities(np.split(images, range(scorer.batch_size, count, scorer.batch_size)))[-1]
        np.testing.assert_allclose(full, trained.model(images), atol=1e-5)


@pytest.mark.usefixtures("png_only")
def test_a_checkpoint_resumes_on_another_number_of_devices(shapes):
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        kf.train("run", data=shapes, callbacks=[stop], **TINY)
    first = kf.Run("run").folder.read_history()
    metrics = kf.train("run", data=shapes, strategy="mirrored", **TINY)
    assert metrics["devices"]["count"] == 2
    assert kf.Run("run").folder.read_history()[:-1] == first
    assert kf.Run("run").evaluate()["columns"] == metrics["columns"]


def test_stock_fit_works_under_a_strategy():
    with open_devices(kf.Settings(strategy="mirrored")).strategy.scope():
        model = kf.build("fractal", B=1, C=2, widths=(4,), input_shape=(4, 4, 3))
        model.compile("adam", "sparse_categorical_crossentropy")
    losses = model.fit(pixels(8, 4, 4, 3), np.zeros(8), batch_size=8, epochs=20, verbose=0).history["loss"]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


WORKER = """
import json, sys, time, keras, numpy as np, keras_fractal as kf
from tests.training.test_devices import SGD, TINY, fitted
data, index, phase = sys.argv[1:]
settings = TINY | {"dropout": 0.2, "xla": True, "epochs": 3}
if phase == "first":
    np.savez(f"update{index}", *fitted(data, frozen=True, batch_size=15, **SGD).model.get_weights())
    stall = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: time.sleep(600))
    kf.train(f"run{index}", data=data, callbacks=[stall], **settings)
else:
    keep = keras.callbacks.LambdaCallback(on_train_end=lambda _: np.savez(f"end{index}", *keep.model.get_weights()))
    print(json.dumps(kf.train(f"run{index}", export_dir=f"export{index}", data=data, callbacks=[keep], **settings)))
"""


def test_a_worker_says_that_it_waits_and_stops_on_ctrl_c():
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    worker = start("-m", "keras_fractal", "train", env={"TF_CONFIG": config})
    try:
        assert any("Waiting for all workers" in line and cluster["worker"][1] in line for line in worker.stderr)
        wait_for(lambda: any(c.status == "LISTEN" for c in psutil.Process(worker.pid).net_connections()), worker)
        worker.send_signal(signal.SIGINT)
        finish(worker, -signal.SIGINT)
    finally:
        worker.kill()


def test_two_workers_equal_one_device_and_resume_after_a_kill(shapes, single):
    def launch(phase):
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)]
        return [start("-c", WORKER, shapes, i, phase, env={"TF_CONFIG": configs[i]}) for i in (0, 1)]

    workers = launch("first")
    try:
        wait_for(Path("run0/checkpoints/latest.npz").exists, *workers)
    finally:
        for worker in reversed(workers):
            worker.kill()
            worker.communicate()
    for update in ("update0.npz", "update1.npz"):
        for ours, theirs in zip(np.load(update).values(), single.model.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)

    (chief, errors), (other, _) = (finish(worker) for worker in launch("second"))
    assert "Resuming at step 6 of 18" in errors
    np.testing.assert_equal(dict(np.load("end0.npz")), dict(np.load("end1.npz")))
    metrics = json.loads(chief)
    assert metrics == json.loads(other)
    assert metrics["devices"] == {"count": 2, "kind": "CPU", "xla": True, "precision": "float32"}
    assert {
        name: kf.Run("run0").evaluate()[name] for name in ("examples", "accuracy", "columns")
    }.items() <= metrics.items()
    assert not [*Path().glob("run1"), *Path().glob("export1")]
    assert Path("export0/1/saved_model.pb").exists()
