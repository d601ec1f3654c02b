"""For a script that runs the service in its own process, and prints a report."""

import os

import structlog

from paidup.devtools.demo.replica import is_setting


def own_variables():
    """A developer's own variables may name real accounts."""
    return list(filter(is_setting, os.environ))


def forget_own_variables():
    for name in own_variables():
        del os.environ[name]


def silence_logs():
    structlog.configure(processors=[lambda *_: ""], logger_factory=structlog.ReturnLoggerFactory())
