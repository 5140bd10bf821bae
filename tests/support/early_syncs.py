"""BERT pretraining on the CPU, syncing its ranks as on a GPU whose every micro-batch is slow.

Rank 1 gets SIGTERM during step 5. Each rank prints, in order, what its control hook did.
With CHIEF_HOOK set, only the chief has a hook that could stop the job.
"""

import dataclasses
import os
import runpy
import signal

from harness.cluster.horovod_backend import HorovodCluster
from harness.training import trainer
from harness.training.hooks import save_eval_stop

events = []


class Hook(save_eval_stop.SaveEvalStopHook):
    def __init__(self, *arguments, **options):
        gpu = dataclasses.replace(options["worker"].compute_options, device="gpu")
        options["worker"] = dataclasses.replace(options["worker"], compute_options=gpu)
        super().__init__(*arguments, **options)

    def before_run(self, run_context):
        fetches = super().before_run(run_context)
        events.append("run")
        if self.step == 4 and self._cluster.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return fetches

    def end(self, session):
        print("events:", *events[events.index("run") :], flush=True)
        super().end(session)


def noting(event, method):
    return lambda *arguments: (events.append(event), method(*arguments))[1]


if __name__ == "__main__":
    hooks = trainer.Trainer._hooks

    def with_chief_hook(self, *arguments):
        self._may_be_stopped = self._worker.cluster.is_chief and "CHIEF_HOOK" in os.environ
        return hooks(self, *arguments)

    trainer.Trainer._hooks = with_chief_hook
    save_eval_stop.SECONDS_BETWEEN_SYNCS, trainer.SaveEvalStopHook = 0, Hook
    HorovodCluster.gather = noting("wait", HorovodCluster.gather)
    HorovodCluster.gather_later = noting("overlap", HorovodCluster.gather_later)
    runpy.run_module("harness.bert_pretrain", run_name="__main__")
