"""Runs examples and the code in docs."""

import re
import subprocess
import sys


def run_script(script, *arguments):
    """Returns what it printed."""
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def run_code_blocks(page):
    """Returns the names that they defined."""
    blocks, names = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL), {}
    assert blocks
    exec("\n".join(blocks), names)
    return names
