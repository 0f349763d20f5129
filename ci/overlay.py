"""A new environment in an instant: it sees another's packages, and installs only into itself."""

import subprocess
from pathlib import Path


def create(folder: Path, base_python: Path) -> None:
    subprocess.run([base_python, "-m", "venv", "--without-pip", folder], check=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    borrowed = base_python.parents[1] / site_packages.relative_to(folder)
    (site_packages / "base.pth").write_text(f"{borrowed}\n")
    # Those of the base would install there.
    pip = folder / "bin/pip"
    pip.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
    pip.chmod(0o755)
