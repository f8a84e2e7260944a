import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.variants import VARIANTS

pytest.importorskip("triton")


def case(variant="adamw", dtype="float32", level=None, **keywords):
    return {"variant": variant, "dtype": dtype, "level": level, **keywords}


FEATURES = [
    case(),
    case(dtype="bfloat16", max_grad_norm=1.0),
    case(dtype="float16", level="basic"),
    case(level="full", state_dtype="bfloat16"),
    case(dtype="bfloat16", state_dtype="packed", ema_decay=0.999),
    case("theorem-3.6", "float64", "full"),
]
CASES = [(sm, feature) for sm in (80, 90) for feature in FEATURES]
CASES += [(90, case(variant.name)) for variant in VARIANTS if variant.name != "adamw"]
CASES += [(90, case("muon", max_grad_norm=1.0))]


def test_kernels_compile_with_wide_accesses_exact_arithmetic_and_no_spills(tmp_path):
    script = Path(__file__).with_name("compile_for_gpus.py")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    settings["PYTHONPATH"] = os.pathsep.join([str(script.parents[1]), *sys.path])
    command = [sys.executable, script, json.dumps(CASES)]
    built = json.loads(subprocess.check_output(command, env=os.environ | settings))
    for described, kernels in zip(CASES, built, strict=True):
        assert all(kernel["spilled_bytes"] == 0 for kernel in kernels), (described, kernels)
        *norms, step = (kernel for kernel in kernels if kernel["name"] == "apply")
        assert step["wide_loads"] >= 2, described
        assert step["wide_stores"] >= 1, described
        assert step["approximate"] == 0, described
        assert all(norm["wide_loads"] for norm in norms), described
