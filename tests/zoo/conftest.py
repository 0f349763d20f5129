"""Prints the share of foldable norms that were folded, and fails a family below nine tenths."""

from collections import defaultdict

import pytest

ROWS = []


def pytest_runtest_logreport(report):
    if report.when == "call":
        ROWS.extend(value for key, value in report.user_properties if key == "norms")


def shares():
    totals = defaultdict(lambda: [0, 0])
    for name, folded, foldable, _ in ROWS:
        total = totals[name.partition("/")[0]]
        total[:] = total[0] + folded, total[1] + foldable
    return {family: folded / foldable for family, (folded, foldable) in totals.items() if foldable}


def pytest_sessionfinish(session):
    if any(share < 0.9 for share in shares().values()):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for name, folded, foldable, reasons in sorted(ROWS):
        terminalreporter.line(f"{name:48} {folded:3} of {foldable:3}  {'; '.join(reasons)}")
    for family, share in sorted(shares().items()):
        terminalreporter.line(f"{family}: {share:.1%} of the foldable norms were folded")
