"""Runs one recipe through harness.train and harness.freeze, and has the judge compare."""

import contextlib
import json
import re
import socket
from dataclasses import dataclass, field

from tests.generators.models.recipe import EVAL_STEPS, MICRO_BATCH, RANKS, STEPS
from tests.support.processes import Forked

_PACKAGE = __package__
_MODEL, _HOROVOD = f"{_PACKAGE}.model", f"{_PACKAGE}.with_horovod"


@dataclass
class Verdict:
    """What went amiss with a recipe. A crash is a traceback or a hang, in harness or the judge."""

    wrong: list[str] = field(default_factory=list)
    crashed: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)

    @property
    def kind(self):
        return next((kind for kind, causes in vars(self).items() if causes), "match")


def write_data(directory):
    directory.mkdir(parents=True, exist_ok=True)
    Forked(f"{_PACKAGE}.inputs", directory).result().ok()


def check(recipe, data, directory, more_flags=()):
    """Trains on one rank and exports, and then on two ranks that accumulate, stop and resume."""
    runs = _Runs(recipe, data, directory, more_flags)
    export = [f"--export_dir={directory / 'export'}"]
    if recipe.serving != "none":
        export.append(f"--serving_input_fn={_MODEL}:serving_input")
    if runs.train("one_rank", 1, recipe.batch, recipe.one_rank_resumes == "yes", export):
        paths = (f"--checkpoint={directory / 'one_rank'}", f"--output_file={directory}/frozen.pb")
        runs.finish("freeze", [Forked("harness.freeze", *paths)])
    accumulation = [f"--num_accumulation_steps={recipe.accumulation}"]
    runs.train("two_ranks", RANKS, MICRO_BATCH, True, accumulation)
    return runs.judged()


class _Runs:
    def __init__(self, recipe, data, directory, more_flags):
        self._recipe, self._data, self._directory = recipe, data, directory
        self._more_flags, self._finished, self._verdict = more_flags, [], Verdict()
        directory.mkdir(parents=True)

    def train(self, stage, ranks, batch, resumes, own_flags):
        params = self._params(batch)
        flags = [*self._flags(params), f"--output_dir={self._directory / stage}", *own_flags]

        def start(*more):
            return [
                Forked("harness.train", *flags, *more, env={"GENERATED_PARAMS": params, **place})
                for place in _places(ranks)
            ]

        if resumes:
            stop = (f"--run_steps={self._recipe.resumed_at}", "--do_train", "--nodo_eval")
            if not self.finish(f"{stage}_stopped", start(*stop, "--export_dir=")):
                return False
        return self.finish(stage, start())

    def finish(self, stage, processes):
        """Waits for the processes of a stage, and says whether they succeeded."""
        with contextlib.ExitStack() as stack:
            for process in processes:
                stack.enter_context(process)
            try:
                results = [process.result() for process in processes]
            except AssertionError as hang:
                (self._directory / f"{stage}.log").write_text(str(hang))
                self._verdict.crashed.append(f"{stage}: it hangs")
                return False
        output = "".join(result.output for result in results)
        (self._directory / f"{stage}.log").write_text(output)
        if not any(result.status for result in results):
            self._finished.append(stage)
            return True
        error = re.search(r"^error: (.*)", output, re.MULTILINE)
        if error and "Traceback" not in output and min(x.status for x in results) > 0:
            self._verdict.refused.append(error[1])
        else:
            self._verdict.crashed.append(f"{stage}: {output.strip().rpartition(chr(10))[2]}")
        return False

    def judged(self):
        (self._directory / "params").write_text(self._params(self._recipe.batch))
        (self._directory / "finished").write_text(json.dumps(self._finished))
        if self.finish("judge", [Forked(f"{_PACKAGE}.judge", self._directory)]):
            self._verdict.wrong = json.loads((self._directory / "differences.json").read_text())
        return self._verdict

    def _params(self, batch):
        params = {"recipe": vars(self._recipe), "data": str(self._data), "batch_size": batch}
        return json.dumps(params)

    def _flags(self, params):
        recipe = self._recipe
        module = _HOROVOD if recipe.sharding == "horovod" else _MODEL
        reader = "sharded_input" if recipe.sharding == "input_context" else "train_input"
        flags = [f"--input_fn={module}:{reader}", f"--eval_input_fn={_MODEL}:eval_input"]
        if recipe.given_as == "estimator":
            flags.append(f"--model={_MODEL}:estimator")
        else:
            flags += [f"--model={module}:model_fn", f"--params={params}"]
        flags += [f"--seed={recipe.seed}", f"--train_steps={STEPS}", "--intra_op_threads=1"]
        if recipe.api == "tf1":
            flags.append("--tf1")
        if recipe.validation == "yes":
            flags.append(f"--eval_every_steps={recipe.resumed_at}")
        if recipe.eval_length == "limited":
            flags.append(f"--eval_steps={EVAL_STEPS}")
        # Without it, the pipeline's random ops begin again on resuming, as in a plain Estimator.
        if recipe.mapping == "augmented":
            flags.append("--replay_input")
        return [*flags, *self._more_flags]


def _places(ranks):
    """The variables through which each rank finds the others."""
    if ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    common["HOROVOD_GLOO_RENDEZVOUS_PORT"] = str(port)  # Otherwise it takes one that is not probed.
    return [{"RANK": str(rank), **common} for rank in range(ranks)]
