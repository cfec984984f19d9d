"""Runs several `pcnet` commands in one process, so that JAX is imported once, and prints one JSON line for each.

The only argument is a JSON list of argument lists. Two environment variables simulate other systems:
`TEST_UNIMPORTABLE` lists modules that fail to import, and `TEST_MAX_FILE_BYTES` limits file sizes, like a full disk.
"""

import contextlib
import io
import json
import os
import sys


def main():
    sys.modules.update(dict.fromkeys(os.environ.get("TEST_UNIMPORTABLE", "").split()))
    if max_file_bytes := int(os.environ.get("TEST_MAX_FILE_BYTES", 0)):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    from pcnet_jax import cli

    cli.process.install_interrupt_handlers()
    for arguments in json.loads(sys.argv[1]):
        with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
            exit_code = cli.main(arguments)
        print(json.dumps({"status": exit_code, "out": stdout.getvalue(), "errors": stderr.getvalue()}), flush=True)


if __name__ == "__main__":
    main()
