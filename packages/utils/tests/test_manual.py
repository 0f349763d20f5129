"""The manuals show the published results, and publishing loses none."""

import json

import pytest
from manual import pages, results, tables

pytestmark = pytest.mark.once


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_published_results(page):
    text = page.read_text("utf-8")
    assert "<!-- results: " in text
    assert pages.filled(text, tables.regions(results.load(pages.RESULTS))) == text


def test_only_marked_regions_are_filled_and_text_stays_text():
    page = "a\n<!-- results: x -->\n{}\n<!-- end -->\nb\n<!-- results: y -->\n{}<!-- end -->\n"
    filled = pages.filled(page.format("old\nrows", ""), {"x": r"\1 \g<0>", "y": "new"})
    assert filled == page.format(r"\1 \g<0>", "new\n")


def written(folder, speedups, *, processor="Zen", quiet="1", is_whole=True):
    setup = {"processor": processor, "isa": "avx2", "torch": "2.13", "environment": {"A": quiet}}
    groups = [{"name": k, "speedup": v, "is_whole": is_whole} for k, v in speedups.items()]
    folder.mkdir()
    (folder / "op.json").write_text(json.dumps({"setup": setup, "groups": groups}))
    return folder / "op.json"


def published(folder):
    return {each["name"]: each["speedup"] for each in results.load(folder)["op"].entries}


def test_a_later_run_replaces_only_its_own_groups(tmp_path):
    results.publish([written(tmp_path / "1", {"3×3": 2.0, "b": 3.0})], tmp_path / "results")
    results.publish([written(tmp_path / "2", {"3×3": 4.123456})], tmp_path / "results")
    assert published(tmp_path / "results") == {"3×3": 4.123, "b": 3.0}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"processor": "Xeon"}, "is from Xeon"),
        ({"quiet": None}, "--as-users-run"),
        ({"is_whole": False}, "no whole group"),
    ],
)
def test_a_refused_file_changes_nothing(options, reason, tmp_path):
    results.publish([written(tmp_path / "1", {"a": 2.0})], tmp_path / "results")
    files = [written(tmp_path / "2", {"a": 3.0}), written(tmp_path / "3", {"a": 4.0}, **options)]
    with pytest.raises(results.Refused, match=reason):
        results.publish(files, tmp_path / "results")
    assert published(tmp_path / "results") == {"a": 2.0}


def test_a_sweep_from_another_processor_replaces_the_whole_of_its_own(tmp_path):
    def sweep(folder, speedups, processor):
        path = written(tmp_path / folder, speedups, processor=processor)
        return path.rename(path.with_name("sweep-avx2.json"))

    first = [written(tmp_path / "1", {"a": 2.0}), sweep("2", {"a": 1.0, "b": 1.0}, "Zen")]
    results.publish(first, tmp_path / "results")
    later = [sweep("3", {"b": 5.0}, "Xeon"), written(tmp_path / "4", {"a": 3.0})]
    results.publish(later, tmp_path / "results")
    run = results.load(tmp_path / "results")["sweep-avx2"]
    assert (run.setup["processor"], [each["speedup"] for each in run.entries]) == ("Xeon", [5.0])
    assert published(tmp_path / "results") == {"a": 3.0}
