"""What the loop needs of its devices, and the simplest case: one device of JAX's."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from keras_fractal.config.network import CUSTOM
from keras_fractal.config.plan import Plan
from keras_fractal.models.compiling import compiled
from keras_fractal.training.objective import Objective


@dataclasses.dataclass(frozen=True)
class Devices:
    """One device of one process. `TensorFlowDevices` extends this to several.

    Attributes:
        kind: "GPU" or "CPU".
        xla: Whether each replica's forward and backward pass is compiled.
        fastest_dtype: What the precision `auto` stands for.
        replicas: The number of devices on all machines.
        local_replicas: The numbers of those on this machine.
    """

    kind: str
    xla: bool
    fastest_dtype: str
    replicas: int = 1
    local_replicas: tuple[int, ...] = (0,)

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the run folder."""
        return 0 in self.local_replicas

    @property
    def on_one_machine(self) -> bool:
        """Whether this process has every replica."""
        return len(self.local_replicas) == self.replicas

    def dtype(self, precision: str) -> str:
        """The type in which all workers compute. Weights are always float32."""
        dtype = self.fastest_dtype if precision == "auto" else precision.removeprefix("mixed_")
        return self.from_chief(dtype.encode).decode()

    def from_chief(self, function: Callable[[], bytes]) -> bytes:
        """Calls `function` on the chief, and gives every worker its result or its `UsageError`."""
        return function()

    def scope(self) -> contextlib.AbstractContextManager:
        """Where the model and the optimizer are made."""
        return contextlib.nullcontext()

    def compile(self, model: keras.Model, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A fast `function` of a batch of images, which the replicas share equally."""
        return compiled(model, function)

    def objective_for(self, plan: Plan) -> type[Objective]:
        """The quickest way to compute a plan's loss."""
        if (keras.backend.backend(), self.kind, plan.paths) == ("jax", "GPU", "tied") and plan.model != CUSTOM:
            from keras_fractal.training.paired import PairedObjective

            return PairedObjective
        return Objective

    def make_step(self, objective: Objective, optimizer: keras.optimizers.Optimizer) -> Callable[..., Any]:
        """A function that takes some steps, and updates the variables.

        It takes each local replica's `Batch`, stacked over the steps; each step's learning rate; and 1.0
        if this worker wants to stop. It returns each step's loss, logits and labels, and whether any
        worker wants to stop.
        """
        from keras_fractal.training.jax_step import JaxStep

        return JaxStep(objective, optimizer)
