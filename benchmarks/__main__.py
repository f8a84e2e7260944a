"""`python -m benchmarks [NAME...]` prints each figure beside its target."""

import argparse
import platform
import subprocess
import sys

import torch

QUICK = (
    "step",
    "loop",
    "startup",
    "overheads",
    "fallback",
    "unusual",
    "optimizers",
    "monitor",
    "record",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=QUICK, help=f"default: {' '.join(QUICK)}")
names = parser.parse_args().names
print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads", end="")
print(f", {torch.backends.cpu.get_cpu_capability()}", flush=True)
for name in names:  # a process each, so that one's allocations do not shape the next one's
    subprocess.run(
        [sys.executable, "-c", f"from benchmarks.{name} import main; main()"], check=True
    )
