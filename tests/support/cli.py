"""The command line, in a subprocess."""

import os
import subprocess
import sys


def run_command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "glaucofed", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
