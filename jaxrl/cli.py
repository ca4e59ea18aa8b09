"""Argument parsing, logging and exit statuses of the commands."""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxrl.config.loader import list_recipes, parse_value, read_config
from jaxrl.config.schema import PRESET, PRESETS, SETTINGS, Config
from jaxrl.distributed import signals
from jaxrl.errors import REPORTED_ERRORS, TransientError, UsageError, escape_control_characters

log = logging.getLogger("jaxrl")
_SETTING_PREFIX = "--config."
# Set before a command imports them: transformers would report that PyTorch is missing, and the
# TensorFlow that JetStream depends on would warn about its rounding. jaxrl uses neither.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def parse_config(
    program: str, description: str | None, argv: Sequence[str], *parents: argparse.ArgumentParser
) -> Config:
    """Parses `--config RECIPE` and `--config.NAME=VALUE`, and skips the options of `parents`."""
    help_lines = [
        "settings, with their defaults:",
        *(
            f"  {key}={field.default!r}\n      {field.description}"
            for key, field in SETTINGS.items()
        ),
        f"  {PRESET}\n      Sets the algo settings for one of: {', '.join(PRESETS)}",
    ]
    parser = argparse.ArgumentParser(
        f"python -m {program}",
        usage=f"%(prog)s --config RECIPE [{_SETTING_PREFIX}NAME=VALUE ...]",
        description=description,
        epilog="\n".join(help_lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        parents=parents,
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="RECIPE",
        help=f"a Python or YAML file, or one of: {', '.join(list_recipes())}",
    )
    options, remaining_arguments = parser.parse_known_args(argv)
    return read_config(options.config, parse_overrides(remaining_arguments))


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Consumes `--config.NAME=VALUE` and `--config.NAME VALUE`, and returns values by name."""
    overrides = {}
    while arguments:
        flag, equals_sign, text = arguments.pop(0).partition("=")
        if not flag.startswith(_SETTING_PREFIX):
            raise UsageError(
                f"Cannot parse {flag}. Write a setting as {_SETTING_PREFIX}NAME=VALUE."
            )
        if not equals_sign and (not arguments or arguments[0].startswith("--")):
            raise UsageError(f"{flag} needs a value.")
        key = flag.removeprefix(_SETTING_PREFIX)
        overrides[key] = parse_value(key, text if equals_sign else arguments.pop(0))
    return overrides


def run_command(main: Callable[[Sequence[str]], None]) -> NoReturn:
    log_handler = logging.StreamHandler()
    log_handler.setFormatter(_EscapingFormatter())
    log.addHandler(log_handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    status = call_main(main, sys.argv[1:])
    try:
        print(end="", flush=True)
    except OSError as error:
        log.error("error: Cannot write to standard output: %s.", error.strerror)
        status = status or 1
        # Otherwise Python's own flush at exit fails too, and replaces the status with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if signals.handler.is_multihost and status in (os.EX_SOFTWARE, os.EX_TEMPFAIL):
        # A normal exit would wait at the shutdown barrier for hosts that may be blocked or dead.
        os._exit(status)
    sys.exit(status)


def call_main(main: Callable[[Sequence[str]], None], argv: Sequence[str]) -> int:
    """Logs any error of `main` and returns the exit status. Only a crash logs a traceback.

    The launch scripts restart a job unless its status is 0, 1 or 2.
    """
    try:
        main(argv)
    except REPORTED_ERRORS as error:
        log.error("error: %s", error)
        if isinstance(error, TransientError):
            return os.EX_TEMPFAIL
        return 2 if isinstance(error, UsageError) else 1
    except signals.Interrupted as signal:
        log.error("Stopped by %s. The same command resumes from the last finished step.", signal)
        return signal.status
    except KeyboardInterrupt:
        log.error("Interrupted. The same command resumes from the last checkpoint, if any.")
        return 130
    except Exception as error:
        # tempfile reports ENOENT when it cannot write to any candidate directory.
        if isinstance(error, OSError) and (
            error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            or "No usable temporary directory" in str(error)
        ):
            log.error("error: Cannot write %s: %s.", error.filename or "a file", error.strerror)
            return 1
        log.exception(
            "error: %s crashed.",
            "This or another host" if signals.handler.is_multihost else "jaxrl",
        )
        return os.EX_SOFTWARE
    return 0


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))
