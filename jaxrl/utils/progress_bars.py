"""Progress bars, shown on a terminal unless the "jaxrl" logger suppresses warnings.

The logger of every host but the primary one does, so a job shows each bar once.
"""

import logging
import sys
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        is_shown = sys.stderr.isatty() and logging.getLogger("jaxrl").isEnabledFor(logging.WARNING)
        options.update(disable=not is_shown, dynamic_ncols=True)
        super().__init__(*args, **options)


class TransientProgressBar(ProgressBar):
    """Clears its line when it closes."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"leave": False})
