"""A git repository of this checkout's files as they are now, for tests that change or build it."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def git(root, *arguments):
    settings = "user.name=test", "user.email=test@example.invalid", "commit.gpgSign=false"
    command = "git", "-C", root, *(part for s in settings for part in ("-c", s)), *arguments
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def commit(root):
    git(root, "add", "--all")
    git(root, "commit", "--message=Test")


def copy_checkout(folder):
    names = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in names.split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git(folder, "init", "--quiet")
    commit(folder)
    return folder
