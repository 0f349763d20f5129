"""The virtual environments of environments.toml, made on first use and kept under build/."""

import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
ENVIRONMENTS = nox.project.load_toml(ROOT / "ci/environments.toml")


class Environment:
    def __init__(self, session: nox.Session, name: str = "default") -> None:
        self.session = session
        self._folder = BUILD / "env" / name
        self.python = self._folder / "bin" / "python"

        requirements = ENVIRONMENTS[name]["requirements"]
        # Written last, so that an interrupted install is taken up again.
        stamp, wanted = self._folder / "requirements.txt", "\n".join(requirements)
        if not self.python.exists():
            session.run(sys.executable, "-m", "venv", "--clear", self._folder)
        if not stamp.exists() or stamp.read_text() != wanted:
            session.log(f"Setting up the {name} environment; with torch this takes minutes")
            self.pip("install", *requirements)
            stamp.write_text(wanted)

    def run(self, *command: str | Path, quiet: bool = False, **variables: str) -> str:
        """Runs a command with the environment active. If `quiet`, returns what it printed."""
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        own = self.python.with_name(Path(command[0]).name)
        program = own if own.exists() else command[0]
        output = self.session.run(
            program, *command[1:], env={"PATH": path, **variables}, silent=quiet
        )
        return output if isinstance(output, str) else ""

    def pip(self, *arguments: str | Path, **variables: str) -> None:
        self.run("python", "-m", "pip", *arguments, quiet=True, **variables)

    def evaluate(self, module: str, expression: str) -> str:
        code = f"import {module}; print({expression})"
        return self.run("python", "-c", code, quiet=True).splitlines()[-1]
