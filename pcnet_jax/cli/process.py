"""Configures a `pcnet` process: its devices, and an exit on every Ctrl-C without other libraries' tracebacks.

A KeyboardInterrupt can be lost in two ways. Python discards an exception that is raised in a garbage collector
callback, and JAX registers one. A library that is being imported may catch it, or convert it to another error. In both
cases the process exits immediately, which is safe because all writes are atomic.
"""

import os
import signal
import sys
import traceback
from types import FrameType

INTERRUPTED_EXIT_CODE = 130


def configure_devices(command: str) -> None:
    """Limits the accelerator use of the commands that may run during training.

    By default, JAX allocates most of a GPU's memory, and locks a TPU.
    """
    if command in ("export", "inspect"):
        os.environ["JAX_PLATFORMS"] = "cpu"
    if command in ("label", "demo"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def install_interrupt_handlers() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job keeps ignoring SIGINT
        signal.signal(signal.SIGINT, _handle_interrupt)
    sys.unraisablehook = _handle_unraisable_exception


def _handle_interrupt(_signal_number: int, frame: FrameType | None) -> None:
    file_names = (stack_frame.f_code.co_filename for stack_frame, _ in traceback.walk_stack(frame))
    if any(file_name.startswith("<frozen importlib") for file_name in file_names):
        os._exit(INTERRUPTED_EXIT_CODE)
    raise KeyboardInterrupt


def _handle_unraisable_exception(unraisable: "sys.UnraisableHookArgs") -> None:
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        os._exit(INTERRUPTED_EXIT_CODE)
    # After a failed save or load, TensorStore's other operations report to an event loop that Orbax has closed.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
