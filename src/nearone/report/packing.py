"""Arrays as compressed text, for a page to hold. series.js has the twin of `unpack`."""

import base64
import zlib
from typing import Any

import numpy as np

from nearone.report.downsampling import Array


def pack(values: Array, *, differences: bool = False) -> dict[str, Any]:
    """`values` are float32 or float64. Evenly spaced steps, as `differences`, take no room."""
    if differences:
        values = np.diff(values, prepend=0)
    width = values.itemsize
    # Neighbouring values share their high bytes, which compress once they are side by side.
    planes = np.ascontiguousarray(values, f"<f{width}").view(np.uint8).reshape(-1, width).T
    text = base64.b64encode(zlib.compress(planes.tobytes(), 3)).decode()
    return {"bytes": text, "width": width, "differences": differences}


def unpack(packed: dict[str, Any]) -> Array:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(packed["bytes"])), np.uint8)
    values = planes.reshape(packed["width"], -1).T.ravel().view(f"<f{packed['width']}")
    return values.cumsum() if packed["differences"] else values


def narrowed(values: Array) -> Array:
    """In float32, unless that would overflow, underflow or blur them, as it does a β near one."""
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
        tolerance = np.minimum(1e-6 * np.abs(values), 1e-5 * np.ptp(values))
        return single if (np.abs(single - values) <= tolerance).all() else values.astype(np.float64)
