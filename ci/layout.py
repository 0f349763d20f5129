"""Where things are, and what the packages are called."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"

PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
OP_PACKAGES = [package for package in PACKAGES if package != "utils"]


def distribution_name(package: str) -> str:
    return "gradops-utils" if package == "utils" else package


def import_name(package: str) -> str:
    return distribution_name(package).replace("-", "_")


def calls_cudnn(package: str) -> bool:
    return (ROOT / "packages" / package / "csrc/cudnn").is_dir()


def tests_of(*packages: str) -> list[str]:
    """The arguments that have pytest test these op packages."""
    folders = [f"packages/{package}/tests" for package in packages]
    return [*(f"--package={package}" for package in packages), "tests/contract", *folders]
