"""`python main.py COMMAND` is the same program as the installed `pcnet COMMAND`."""

from pcnet_jax.cli import run_program

if __name__ == "__main__":
    raise SystemExit(run_program())
