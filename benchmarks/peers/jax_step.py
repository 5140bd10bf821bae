"""A stored StableHLO step, compiled and run by JAX's copy of XLA."""

import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir


class JaxStep:
    """The training step that is stored in a directory, compiled. Each call starts one step."""

    def __init__(self, directory: Path) -> None:
        jax.config.update("jax_enable_x64", True)
        self._directory = directory
        self._description = description = json.loads((directory / "step.json").read_text())
        self._updated = description["updated"]
        text = gzip.decompress((directory / "step.mlir.gz").read_bytes()).decode()
        forms = [jax.ShapeDtypeStruct(x["shape"], x["dtype"]) for x in description["inputs"]]
        # The variables are updated in place, as TensorFlow does it.
        step = jax.jit(_as_function(text), donate_argnums=range(self._updated))
        self.compiled = step.lower(*forms).compile()
        self._inputs: list[Any] = []
        self._results: list[Any] = []

    def start(self) -> None:
        """Puts the variables and the batch on the device. Call it before the first step."""
        rng = np.random.default_rng(0)
        with np.load(self._directory / "inputs.npz") as stored:
            for number, form in enumerate(self._description["inputs"]):
                if "std" not in form:
                    array = stored[str(number)]
                elif form["std"]:
                    noise = rng.standard_normal(form["shape"], np.float32)
                    array = form["mean"] + form["std"] * noise
                else:
                    array = np.full(form["shape"], form["mean"], form["dtype"])
                self._inputs.append(jax.device_put(array))

    def __call__(self) -> None:
        outputs = self.compiled(*self._inputs)
        self._inputs[: self._updated] = outputs[: self._updated]
        self._results = outputs[self._updated :]

    def results(self) -> dict[str, float]:
        """Waits for the last step, and returns its loss, its FLOPs and whether it was applied."""
        return dict(zip(self._description["results"], map(float, self._results), strict=True))

    def profile(self, steps: int) -> list[tuple[str, float]]:
        """Takes this many steps, and returns the name and seconds of each kernel on the GPU."""
        with tempfile.TemporaryDirectory() as directory:
            with jax.profiler.trace(directory):
                for _ in range(steps):
                    self()
                self.results()
            (path,) = Path(directory).rglob("*.xplane.pb")
            profile = jax.profiler.ProfileData.from_file(str(path))
        lines = (line for x in profile.planes if "GPU" in x.name for line in x.lines)
        streams = (line for line in lines if line.name.startswith("Stream"))
        return [(x.name, x.duration_ns / 1e9) for stream in streams for x in stream.events]

    def variables(self) -> dict[str, Any]:
        """Returns the current value of each variable that the step updates, by name."""
        names = (form["name"] for form in self._description["inputs"][: self._updated])
        return dict(zip(names, map(np.asarray, self._inputs), strict=False))


def _as_function(text: str) -> Any:
    """Returns a StableHLO module as a function that JAX can trace, by way of a primitive."""
    with mlir.make_ir_context():
        types = ir.SymbolTable(ir.Module.parse(text).operation)["main"].type.results
        names = {"f32": "float32", "f64": "float64", "i1": "bool", "i32": "int32", "i64": "int64"}
        results = [jax.core.ShapedArray(x.shape, names[str(x.element_type)]) for x in types]

    def lower(context: Any, *arguments: Any) -> Any:
        outer = context.module_context
        module = ir.Module.parse(text)
        types = ir.SymbolTable(module.operation)["main"].type.results
        name = mlir.merge_mlir_modules(outer.module, "step", module, outer.symbol_table)
        return func.CallOp(types, name, arguments).results

    primitive = Primitive("step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, lower)
    return primitive.bind
