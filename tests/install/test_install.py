"""Every way to install a package, each in a clean environment. `nox -s installs` runs it.

GRADOPS_BASE_PYTHON has torch and the build tools, and GRADOPS_FILES lists the sdists and wheels.
"""

import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ci import overlay
from ci.layout import OP_PACKAGES, import_name
from support.checkout import copy_checkout

BASE_PYTHON = Path(os.environ["GRADOPS_BASE_PYTHON"])
FILES = [Path(name) for name in os.environ["GRADOPS_FILES"].split(os.pathsep)]
TRAIN = Path(__file__).with_name("train.py")

each_package = pytest.mark.parametrize("package", OP_PACKAGES)


def file_of(package, suffix):
    (path,) = (path for path in FILES if path.match(f"{import_name(package)}-*{suffix}"))
    return path


@pytest.fixture
def clone(tmp_path):
    return copy_checkout(tmp_path / "clone")


@pytest.fixture
def run(tmp_path):
    """Runs a command in a new environment, which has no gradops package and no index."""
    overlay.create(tmp_path / "env", BASE_PYTHON)
    path = os.pathsep.join([f"{tmp_path}/env/bin", str(BASE_PYTHON.parent), os.environ["PATH"]])
    usual = {"PATH": path, "GRADOPS_CUDA": "off", "PIP_NO_INDEX": "1", "PIP_NO_CACHE_DIR": "1"}

    def run(*command, cwd=tmp_path, **variables):
        env = os.environ | usual | variables
        result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def assert_trains(run, package, from_folder):
    assert Path(run("python", TRAIN, import_name(package)).strip()).is_relative_to(from_folder)


@each_package
def test_from_a_folder_of_wheels(package, run, tmp_path):
    for name in "utils", package:
        shutil.copy(file_of(name, ".whl"), tmp_path)
    run("pip", "install", "--no-index", "--find-links", ".", package)
    assert_trains(run, package, tmp_path / "env")


@each_package
def test_from_an_sdist(package, run, tmp_path):
    sdists = [file_of(name, ".tar.gz") for name in ("utils", package)]
    run("pip", "install", "--no-build-isolation", *sdists)
    assert_trains(run, package, tmp_path / "env")


@each_package
def test_from_a_path_as_its_manual_says(package, run, clone, tmp_path):
    manual = (clone / "packages" / package / "README.md").read_text("utf-8")
    run("sh", "-ec", re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1], cwd=clone)
    shutil.rmtree(clone)
    assert_trains(run, package, tmp_path / "env")


@each_package
def test_from_a_git_url(package, run, clone, tmp_path):
    url = f"git+{clone.as_uri()}#subdirectory=packages"
    run("pip", "install", "--no-build-isolation", f"{url}/utils", f"{url}/{package}")
    shutil.rmtree(clone)
    assert_trains(run, package, tmp_path / "env")


def test_under_build_isolation(run, clone, tmp_path):
    # The torch that pip has fetched before. The newest would be another few gigabytes.
    torch = run("python", "-c", "import torch; print(torch.__version__.partition('+')[0])")
    (pins := tmp_path / "pins.txt").write_text(f"torch=={torch}")
    index = {"PIP_NO_INDEX": "0", "PIP_CONSTRAINT": str(pins), "PIP_BUILD_CONSTRAINT": str(pins)}
    run("pip", "install", "./packages/utils", "./packages/prodgrad", cwd=clone, **index)
    assert_trains(run, "prodgrad", tmp_path / "env")


@each_package
def test_editable(package, run, clone):
    paths = "-e", "packages/utils", "-e", f"packages/{package}"
    run("pip", "install", "--no-build-isolation", *paths, cwd=clone)
    assert_trains(run, package, clone)


def test_all_import_together_in_any_order_with_the_same_results(run):
    run("pip", "install", *(file_of(name, ".whl") for name in ("utils", *OP_PACKAGES)))
    results = run("python", TRAIN, "--every-order").splitlines()
    assert len(results) == math.factorial(len(OP_PACKAGES))
    assert len(set(results)) == 1
