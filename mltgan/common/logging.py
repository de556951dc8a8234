"""Log messages and progress bars. Both go to standard error, which leaves standard output to results.

Modules log to `logging.getLogger(__name__)`. The level of the `mltgan` logger also controls the progress bars.
"""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

package_logger = logging.getLogger("mltgan")


class ConsoleHandler(logging.Handler):
    """Writes each message to the current standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


def configure_logging() -> None:
    """Make mltgan's messages visible by default. A level that was set before the import is kept."""
    package_logger.addHandler(ConsoleHandler())
    package_logger.propagate = False  # An application's root handler would print every message a second time.
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)


def create_progress_bar(description: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm bar that appears after one second. If standard error is a file, it updates every 30 seconds."""
    return tqdm(
        items,
        desc=description,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        dynamic_ncols=True,
        disable=not package_logger.isEnabledFor(logging.INFO),
        **options,
    )
