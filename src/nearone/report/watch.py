"""Keeping a page current while its runs train."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from nearone.diagnosis import diagnose
from nearone.record import RecordError, Run, load_run
from nearone.record.folder import SEGMENTS
from nearone.report.run import summary, write_html
from nearone.report.text import printable

_BUSY_SHARE = 0.1  # the most time to spend on drawing, as training has a better use for it


def watch(folders: Sequence[Path], page: Path, seconds: float, say: Callable[[str], None]) -> None:
    """Rewrite the page when a record changes, and `say` when a verdict does, until Ctrl-C."""
    runs: list[Run] = []
    drawn, said = None, None
    with suppress(KeyboardInterrupt):
        while True:
            start, sizes = time.monotonic(), _sizes(folders)
            if sizes != drawn:
                try:
                    runs = [load_run(folder) for folder in folders]
                except (FileNotFoundError, RecordError) as error:  # it may not have begun yet
                    status = text = f"Waiting: {printable(str(error))}"
                else:
                    write_html(runs, page, refresh=seconds)
                    status, drawn = str([diagnose(run).headline for run in runs]), sizes
                    text = summary(runs) if status != said else ""
                if status != said:
                    say(text)
                said = status
            time.sleep(max(seconds, (time.monotonic() - start) / _BUSY_SHARE))
    if runs and page.exists():  # leave a page that does not refresh, but revive no deleted folder
        with suppress(FileNotFoundError, RecordError):
            runs = [load_run(folder) for folder in folders]
        write_html(runs, page)


def _sizes(folders: Sequence[Path]) -> dict[Path, int]:
    """A record only grows, and a network file system may be slow to update its files' times."""
    sizes = {}
    for file in (file for folder in folders for file in folder.glob(f"{SEGMENTS}/*")):
        with suppress(FileNotFoundError):
            sizes[file] = file.stat().st_size
    return sizes
