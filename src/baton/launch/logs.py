"""The form and the level of a process's log."""

import json
import logging
import os
import re
import sys
from datetime import datetime

from baton.launch import output

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    process = ""
    is_json = False

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone()
        message = record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self.is_json:
            line = {
                "time": time.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "process": self.process,
                "message": message,
            }
            fields = getattr(record, "fields", {}) | ({"traceback": trace} if trace else {})
            return json.dumps(line | fields)
        # A message may quote a user, who must not be able to forge a line or steer a terminal.
        message = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message.rstrip("\n"))
        head = f"{time:%Y-%m-%d %H:%M:%S} {record.levelname:<7} {self.process:<9}"
        return f"{head} {message}" + (f"\n{trace}" if trace else "")


class _CurrentStderr:
    """Progress bars replace sys.stderr for a while, so that lines appear above them."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()


_formatter = _Formatter()


def start_logging(process: str, level: str = "info", form: str = "text") -> None:
    """Call this again once the settings are known. Libraries log only their warnings."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    _formatter.process, _formatter.is_json = process, form == "json"
    output.queue_writes(lambda text: _format(logging.WARNING, text))
    handler = logging.StreamHandler(_CurrentStderr())
    handler.setFormatter(_formatter)
    handler.setLevel(level.upper())
    logging.getLogger().handlers = [handler]
    logging.getLogger("baton").setLevel(level.upper())
    logging.captureWarnings(True)


def print_error(problem: str) -> None:
    """Prints the error that ends the process, as one line."""
    problem = " ".join(problem.split())
    line = _format(logging.ERROR, problem) if _formatter.is_json else f"baton: {problem}"
    print(line, file=sys.stderr)


def _format(level: int, text: str) -> str:
    return _formatter.format(logging.LogRecord("baton", level, "", 0, text, None, None))
