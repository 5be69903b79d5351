import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from slimbayes.cli.output_directory import REPORT, reserve_directory

NAMES = ["edges.csv", REPORT, "fit.nc"]


def create_writers(content):
    text = f'<meta name="generator" content="slimbayes">{content}'
    return dict.fromkeys(NAMES, lambda path: path.write_text(text))


def read_contents(directory):
    files = (path for path in directory.iterdir() if path.is_file())
    return {path.name: path.read_text().splitlines()[0].split(">")[-1] for path in files}


def write_run(path, content):
    with reserve_directory(path, NAMES, [], force=False) as directory:
        directory.write(create_writers(content))


def test_file_created_during_the_fit_is_kept_and_so_is_the_fit(tmp_path):
    with reserve_directory(tmp_path, NAMES, [], force=False) as directory:
        (tmp_path / "edges.csv").write_text("user data")
        with pytest.raises(OSError, match=r"edges\.csv exists.*Wrote .*run-"):
            directory.write(create_writers("new"))
    assert read_contents(tmp_path) == {"edges.csv": "user data"}
    [fallback] = tmp_path.glob("run-*")
    assert read_contents(fallback) == dict.fromkeys(NAMES, "new")


def test_directory_removed_during_the_fit_is_recreated(tmp_path):
    with reserve_directory(tmp_path / "out", NAMES, [], force=False) as directory:
        directory.path.rmdir()
        directory.write(create_writers("new"))
    assert sorted(os.listdir(tmp_path / "out")) == sorted(NAMES)


def test_file_that_cannot_be_replaced_leaves_the_earlier_run_intact(tmp_path, monkeypatch):
    def rename_unless_locked(source, target):
        if target == tmp_path / "fit.nc":
            raise PermissionError(1, "Operation not permitted")
        return rename(source, target)

    write_run(tmp_path, "old")
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", rename_unless_locked)
    with pytest.raises(OSError, match=r"not permitted.*fit\.nc.*Wrote"):
        write_run(tmp_path, "new")
    assert read_contents(tmp_path) == dict.fromkeys(NAMES, "old")


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_concurrent_runs_leave_the_files_of_one_run(tmp_path):
    (tmp_path / ".slimbayes-staging-abandoned").mkdir()
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(write_run, [tmp_path] * 40, range(40)))
    assert sorted(os.listdir(tmp_path)) == sorted(NAMES)
    assert len(set(read_contents(tmp_path).values())) == 1
