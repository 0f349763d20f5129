"""Fills the regions of a page that lie between `<!-- results: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[4]
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
RESULTS, PLOTS = ROOT / "docs/results", ROOT / "docs/plots"

_REGION = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, regions: Mapping[str, str]) -> str:
    return _REGION.sub(lambda found: f"{found[1]}{regions[found[2]]}\n{found[3]}", page)
