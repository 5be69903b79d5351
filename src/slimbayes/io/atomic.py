"""Atomic replacement of one file, and all-or-nothing replacement of several."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    The temporary name keeps the suffix, since writers choose formats by it. After an exception
    it is removed, and an existing file at `path` is unchanged.
    """
    with replace_all_atomically([path]) as [temporary]:
        yield temporary


@contextmanager
def replace_all_atomically(paths: Sequence[PathLike]) -> Iterator[list[Path]]:
    """As `replace_atomically`; if one of `paths` cannot be replaced, the others are restored."""
    targets = [_resolve_target(path) for path in paths]
    with ExitStack() as cleanup:
        temporaries = [_create_temporary_name(target) for target in targets]
        for path, target, temporary in zip(paths, targets, temporaries, strict=True):
            cleanup.callback(temporary.unlink, missing_ok=True)
            with _report_errors_for(path):
                temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield temporaries
        _commit_files(temporaries, targets)


def _resolve_target(path: PathLike) -> Path:
    target = Path(os.path.realpath(Path(path).expanduser()))  # A symbolic link is preserved.
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a directory. Give a file name.")
    if target.exists() and not target.is_file():  # A rename would destroy a pipe or a device.
        raise FileExistsError(f"Cannot write {path}: it is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {target.parent}.")
    return target


def _create_temporary_name(target: Path) -> Path:
    return target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")


@contextmanager
def _report_errors_for(path: PathLike) -> Iterator[None]:
    """Make an OSError name `path` instead of a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _commit_files(temporaries: list[Path], targets: list[Path]) -> None:
    backups = []
    with ExitStack() as rollback:
        for temporary, target in zip(temporaries, targets, strict=True):
            with _report_errors_for(target):
                exists = target.exists()
                if exists:
                    shutil.copymode(target, temporary)
                if exists and target is not targets[-1]:  # The last rename is never undone.
                    backups.append(target.replace(_create_temporary_name(target)))
                    rollback.callback(backups[-1].replace, target)
                temporary.replace(target)
                if not exists:
                    rollback.callback(target.unlink)
        rollback.pop_all()
    for backup in backups:
        backup.unlink()
