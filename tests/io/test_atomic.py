import os
from pathlib import Path

import pytest

from slimbayes.io.atomic import replace_all_atomically, replace_atomically


def test_the_file_appears_only_when_the_block_ends(tmp_path):
    target = tmp_path / "edges.csv"
    with replace_atomically(target) as temporary:
        temporary.write_text("new")
        assert not target.exists()
    assert target.read_text() == "new"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_failure_keeps_old_file_and_removes_temporary(tmp_path, failure):
    target = tmp_path / "edges.csv"
    target.write_text("old")

    def write_half():
        with replace_atomically(target) as temporary:
            temporary.write_text("ne")
            raise failure

    with pytest.raises(failure):
        write_half()
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.skipif(os.name != "posix", reason="needs modes and symbolic links")
def test_symlinks_and_permissions_are_preserved(tmp_path):
    private, link = tmp_path / "private.nc", tmp_path / "latest.nc"
    private.touch(mode=0o600)
    link.symlink_to(private)
    with replace_atomically(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert private.read_text() == "new"
    assert private.stat().st_mode & 0o777 == 0o600


def test_invalid_path_is_reported(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="no directory"),
        replace_atomically(tmp_path / "no" / "a.nc"),
    ):
        pass
    with pytest.raises(IsADirectoryError, match="is a directory"), replace_atomically(tmp_path):
        pass


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (
        pytest.raises(FileExistsError, match="not a regular file"),
        replace_atomically(tmp_path / "pipe"),
    ):
        pass
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("failing_rename", range(4))
def test_failed_rename_restores_all_files(tmp_path, monkeypatch, failing_rename):
    paths = [tmp_path / name for name in ("existing", "new", "last")]
    for path in paths[::2]:
        path.write_text("old")
    rename, calls = Path.replace, []

    def rename_or_fail(source, target):
        calls.append(target)
        if len(calls) == failing_rename + 1:
            raise PermissionError(1, "Operation not permitted")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", rename_or_fail)
    with pytest.raises(PermissionError), replace_all_atomically(paths):
        pass
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"existing": "old", "last": "old"}
