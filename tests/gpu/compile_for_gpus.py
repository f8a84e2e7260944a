"""Compile kernels for GPUs that are not there, and print what the assembler made of them as JSON.

A script, since a process that interprets Triton cannot also compile it.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from support.pairs import parameters, set_gradients
from support.variants import VARIANTS, Variant
from triton.backends.compiler import GPUTarget

import nearone
from nearone.engine import routes
from nearone.kernels.gpu import batch as gpu
from nearone.kernels.gpu.compile import ARGUMENTS, OPTIONS

BY_NAME = {variant.name: variant for variant in [*VARIANTS, Variant("muon", nearone.Muon)]}


def kernels_of(variant, dtype, level, **keywords):
    """Take a step with the launch left out, to see which kernels it would run."""
    params, kernels = parameters([(2, 4), (2, 4)], getattr(torch, dtype)), []

    gpu.is_triton_device, routes.check_once = lambda _: True, lambda *_: None
    gpu.GpuBatch._launch = lambda batch, name, _: kernels.append(getattr(batch.kernels, name))
    groups = [{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:]}]
    optimizer = BY_NAME[variant].build(groups, **keywords)
    if level:
        nearone.Monitor(optimizer, level=level)
    set_gradients(params, 0)
    optimizer.step()
    return kernels


@functools.cache
def describe(kernel, capability):
    source = triton.compiler.ASTSource(kernel, ARGUMENTS)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        tool = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(
            re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(tool, text=True))
        )
    ptx = built.asm["ptx"]
    wide = r"\.global\.(?:v4\.[bf]32|v2\.[bf]64)"
    return {
        "name": kernel.__name__,
        "wide_loads": len(re.findall("ld" + wide, ptx)),
        "wide_stores": len(re.findall("st" + wide, ptx)),
        "approximate": len(re.findall(r"(?:sqrt\.approx|div\.full|div\.approx)", ptx)),
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
    }


if __name__ == "__main__":
    cases = json.loads(sys.argv[1])
    print(json.dumps([[describe(k, sm) for k in kernels_of(**case)] for sm, case in cases]))
