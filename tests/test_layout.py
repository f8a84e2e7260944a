"""Imports point down the layers, and `import nearone` stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import nearone

LAYERS = [
    {"cli", "report", "integrations", "__main__"},
    {"diagnosis"},
    {"tuning", "study"},
    {"workloads", "trials"},
    {"monitor"},
    {"optim"},
    {"engine"},
    {"kernels"},
    {"torch_internals"},
    {"breakage", "rules", "theorems", "theory", "record"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
PACKAGE = Path(nearone.__file__).parent


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        depth = DEPTH[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for module in imported_modules(path):
            top, part, *_ = *module.split("."), None
            # The package's own names come from every layer, so they count as the top one.
            if top == "nearone" and DEPTH.get(part, 0) < depth:
                upward.append((path.name, module))
            if top in ("torch", "llvmlite", "triton") and depth == len(LAYERS) - 1:
                upward.append((path.name, module))
    assert not upward


def test_import_loads_no_plotting_trainer_or_triton_code():
    heavy = "plotly jinja2 transformers lightning tensorboard triton joblib dask sklearn pandas"
    code = f"import sys; from nearone import *; print(*sys.modules.keys() & {heavy!r}.split())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_reports_and_bounds_need_no_torch():
    code = "import sys, nearone.cli.report, nearone.cli.bound; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_public_package_needs_no_import_of_its_own():
    code = "import nearone; nearone.report.__name__"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
