"""Ctrl-C ends a `pcnet` process even where Python or a library would suppress the KeyboardInterrupt."""

import os
import subprocess
import sys

import pytest

from tests.helpers.common import ROOT

# Replaces `pcnet demo` with the function that --out names.
INTERRUPTED_PROGRAM = """
import gc, signal, sys
from pcnet_jax import cli

def interrupt_garbage_collection():
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
    gc.collect()

def interrupt_import():
    import suppresses_interrupt

def run_command(arguments):
    globals()[str(arguments.out)]()
    print("not interrupted")

signal.signal(signal.SIGINT, signal.default_int_handler)
cli.demo.run = run_command
sys.exit(cli.run_program())
"""
SUPPRESSING_MODULE = "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept: pass"


@pytest.mark.parametrize("function_name", ["interrupt_garbage_collection", "interrupt_import"])
def test_sigint_exits_silently_with_code_130(tmp_path, function_name):
    (tmp_path / "suppresses_interrupt.py").write_text(SUPPRESSING_MODULE)
    command = [sys.executable, "-c", INTERRUPTED_PROGRAM, "demo", f"--out={function_name}"]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (130, b"", b"")
