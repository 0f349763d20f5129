#!/usr/bin/env python3
"""Runs nox with these arguments, installing it under build/ first. It needs only Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"gradops needs Python 3.10 or later, but this is {sys.version.split()[0]}")
    folder = ROOT / "build" / "env" / "nox"
    python = folder / "bin" / "python"
    if not (python.exists() and python.with_name("nox").exists()):
        print(f"Installing nox in {folder}", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "nox>=2025.5"], check=True)
    os.execv(python, [str(python), "-m", "nox", "-f", str(ROOT / "noxfile.py"), *sys.argv[1:]])


if __name__ == "__main__":
    main()
