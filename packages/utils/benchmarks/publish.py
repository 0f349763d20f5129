"""Adds benchmarks' results to docs/results, and makes the manuals' tables and plots again."""

import argparse
from pathlib import Path

from manual import pages, plots, results, tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="JSON that the benchmarks wrote")
    try:
        results.publish(parser.parse_args().files, pages.RESULTS)
    except (OSError, results.Refused) as reason:
        parser.error(str(reason))
    runs = results.load(pages.RESULTS)
    regions = tables.regions(runs)
    for page in pages.PAGES:
        page.write_text(pages.filled(page.read_text("utf-8"), regions), encoding="utf-8")
    plots.draw(runs, pages.PLOTS)


if __name__ == "__main__":
    main()
