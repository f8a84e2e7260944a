"""One training loop, run many times: in parallel, and never the same trial twice.

    runner = Runner(jobs=2, cache="runs/trials")
    results = runner.run(workload, [Trial(lr=lr, steps=1000, batch_size=64) for lr in rates])

To measure something of your own, pass a function of the `Training`. What it returns is kept:

    def monitored(training):
        with nearone.Monitor(training.optimizer, level="full") as monitor:
            result = training.run()
        return result, monitor.measure("gradient")

    runner.run(workload, trials, monitored)
"""

from nearone.trials.runner import Runner, searching
from nearone.trials.training import Result, Training
from nearone.trials.trial import OPTIMIZERS, Schedule, Trial

__all__ = ["OPTIMIZERS", "Result", "Runner", "Schedule", "Training", "Trial", "searching"]
