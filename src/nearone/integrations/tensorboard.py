"""The monitor's figures in TensorBoard, from a plain loop."""

from nearone.integrations.extras import needs_extra
from nearone.integrations.figures import PREFIX, for_logger
from nearone.monitor.monitor import Monitor

with needs_extra("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter

__all__ = ["SummaryWriter", "write_figures"]


def write_figures(writer: SummaryWriter, monitor: Monitor, prefix: str = PREFIX) -> None:
    """Add `monitor.figures()` as scalars, at the step that they describe."""
    figures = monitor.figures()
    step = int(figures.get("step", monitor.steps))
    for name, value in for_logger(figures, prefix).items():
        writer.add_scalar(name, value, step)
