"""The `tfmulti` logger. Its lines appear once, whether or not the program has set up logging."""

import logging
import sys


class _Fallback(logging.Handler):
    """Writes to standard error those records that none of the program's handlers will take."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        if any(
            not isinstance(handler, _Fallback | logging.NullHandler)
            and record.levelno >= handler.level
            for handler in others
        ):
            return
        level = "" if record.levelno < logging.WARNING else f"{record.levelname}: "
        try:
            # Looked up each time, since notebooks and progress displays replace the stream.
            print(f"tfmulti: {level}{self.format(record)}", file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


logger = logging.getLogger("tfmulti")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def counted(number: int, noun: str) -> str:
    """Such as "1 device" or "2 devices"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
