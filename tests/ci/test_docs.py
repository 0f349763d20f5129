"""The docs' commands and links lead somewhere. The packages' own tests run their Python."""

import json
import re
import subprocess
import sys

import pytest

from ci.layout import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]

each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda p: str(p.relative_to(ROOT)))


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_have_targets(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_commands_name_sessions_and_every_session_is_described():
    command = [sys.executable, "-m", "nox", "--list", "--json", "--keywords", "not nothing"]
    listed = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    sessions = {each[key] for each in listed for key in ("name", "session")}
    text = "".join(page.read_text("utf-8") for page in PAGES)
    named = set(re.findall(r'[ `]-s "?([\w()-]+)', text))
    assert {"demo", "tests"} <= named <= sessions
    table = (ROOT / "docs/development.md").read_text("utf-8")
    assert {each["name"] for each in listed} <= set(re.findall(r"`([\w-]+)[(`]", table))


def test_the_readme_installs_as_a_manual_does():
    """tests/install runs the manuals' commands."""
    manual = shell_blocks(ROOT / "packages/nhwc-conv/README.md")[0]
    assert manual in shell_blocks(ROOT / "README.md")
