"""Creates an Optuna study without its log line, which would name a study that users never see."""

import logging
import threading
from typing import Any

import optuna

_lock = threading.Lock()


def create_study(**options: Any) -> optuna.Study:
    with _lock:
        level = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(max(level, logging.WARNING))
    try:
        return optuna.create_study(**options)
    finally:
        # A thread that came second saw the raised level, and must not keep it.
        if level < logging.WARNING:
            optuna.logging.set_verbosity(level)
