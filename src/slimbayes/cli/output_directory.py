"""The output directory: validated before the fit, and updated all-or-nothing after it.

The report ends in a manifest of the files written with it and their checksums. Without --force,
only files that match the manifest are replaced, so a file that the user made or edited is safe.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from slimbayes.cli.messages import print_message
from slimbayes.io.atomic import replace_all_atomically
from slimbayes.mcmc.signals import defer_signals

Writers = Mapping[str, Callable[[Path], None]]

REPORT, FIT = "report.html", "fit.nc"
PAGE_SUFFIXES = (".html", ".htm")
_REPORT_SIGNATURE = '<meta name="generator" content="slimbayes">'
_STAGING_PREFIX = ".slimbayes-staging-"


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    input_paths: Collection[Path]
    force: bool

    def check(self, file_names: Collection[str]) -> None:
        """Create the directory; raise ValueError if `file_names` may not be written to it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise ValueError(f"Cannot write to the directory {self.path}: {reason}.") from error
        with _lock_directory(self.path):
            conflict = self._find_conflict(file_names)
        if conflict:
            raise ValueError(" ".join(conflict))

    def write(self, writers: Writers, is_partial: bool = False) -> None:
        """Write all files to a staging directory, then install all of them or none.

        If they cannot be installed, they are kept in a new subdirectory and OSError is raised.
        A partial fit also goes to a subdirectory, if it would replace an earlier run.
        """
        self.path.mkdir(parents=True, exist_ok=True)  # Another run may have removed it.
        with _lock_directory(self.path) as is_locked, ExitStack() as cleanup:
            if is_locked:  # No other run is writing, so these were left by a killed process.
                for abandoned in self.path.glob(f"{_STAGING_PREFIX}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            staging = self.path / f"{_STAGING_PREFIX}{secrets.token_hex(6)}"
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            try:
                _write_files(staging, writers)
            except OSError as error:
                reason = error.strerror or error
                raise OSError(f"Nothing was written to {self.path}: {reason}.") from error
            with defer_signals():
                if is_partial and _read_report(self.path / REPORT):
                    print_message(_move_to_subdirectory(staging, "partial", writers))
                    return
                try:
                    self._install_files(staging, list(writers))
                except OSError as error:
                    location = _move_to_subdirectory(staging, "run", writers)
                    raise OSError(f"{str(error).rstrip('.')}. {location}") from error

    def _install_files(self, staging: Path, file_names: list[str]) -> None:
        if conflict := self._find_conflict(file_names):  # It may have appeared during the fit.
            raise FileExistsError(conflict[0])
        retained = {
            name: checksum
            for name, checksum in _read_manifest(self.path).items()
            if name not in file_names and (self.path / name).exists()
        }
        with replace_all_atomically([self.path / name for name in file_names]) as temporaries:
            for name, temporary in zip(file_names, temporaries, strict=True):
                shutil.copyfile(staging / name, temporary)
                if name == REPORT:
                    _append_manifest(temporary, retained)
        stale = [name for name in retained if name != FIT and len(file_names) > 1]
        note = f" It also holds {', '.join(stale)}, from an earlier run." if stale else ""
        print_message(f"Wrote {', '.join(file_names)} to {self.path}.{note}")

    def _find_conflict(self, file_names: Collection[str]) -> tuple[str, str] | None:
        """Return the reason why a file may not be replaced, and advice; None if all may be."""
        for path in (self.path / name for name in file_names if (self.path / name).exists()):
            if any(other.exists() and path.samefile(other) for other in self.input_paths):
                return f"{path} is an input of this command.", "Choose another -o."
            if not path.is_file():
                return f"{path} is not a regular file.", "Choose another -o."
            if not (self.force or _is_unmodified_output(path)):
                return (
                    f"{path} exists, and is not an unmodified output of an earlier run.",
                    "Choose another -o, or replace it with --force.",
                )
        return None


@contextmanager
def reserve_directory(
    path: Path | None, file_names: Collection[str], input_paths: Collection[Path], force: bool
) -> Iterator[OutputDirectory | None]:
    """Yield the validated directory. If it was created here and is empty at exit, remove it."""
    if path is None:
        yield None
        return
    created = [ancestor for ancestor in (path, *path.parents) if not os.path.lexists(ancestor)]
    try:
        directory = OutputDirectory(path, input_paths, force)
        directory.check(file_names)
        yield directory
    finally:
        with suppress(OSError):
            for ancestor in created:
                ancestor.rmdir()


@contextmanager
def _lock_directory(path: Path) -> Iterator[bool]:
    """Serialise concurrent runs. Yield False where the file system cannot lock a directory."""
    with ExitStack() as cleanup:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                is_locked = True
        yield is_locked


def _write_files(directory: Path, writers: Writers) -> None:
    directory.mkdir(parents=True)
    for name, write_file in writers.items():
        write_file(directory / name)
    if REPORT in writers:
        others = [name for name in writers if name != REPORT]
        checksums = {name: _compute_checksum(directory / name) for name in others}
        _append_manifest(directory / REPORT, checksums)


def _move_to_subdirectory(staging: Path, prefix: str, file_names: Collection[str]) -> str:
    """Rename the staging directory to a visible name, and return a message that gives it."""
    path = staging.rename(staging.with_name(f"{prefix}-{secrets.token_hex(4)}"))
    return f"Wrote {', '.join(file_names)} to {path} instead of {path.parent}."


def _is_unmodified_output(path: Path) -> bool:
    if path.suffix.lower() in PAGE_SUFFIXES:
        return bool(_read_report(path))
    return _read_manifest(path.parent).get(path.name) == _compute_checksum(path)


def _read_report(path: Path) -> str:
    """Return the text of the file if it is a slimbayes report, otherwise an empty string."""
    page = path.read_text("utf-8", "replace") if path.is_file() else ""
    return page if _REPORT_SIGNATURE in page else ""


def _read_manifest(directory: Path) -> dict[str, str]:
    return dict(re.findall(r"<!-- beside it: (\S+) (\w+) -->", _read_report(directory / REPORT)))


def _append_manifest(report: Path, checksums: Mapping[str, str]) -> None:
    with report.open("a", encoding="utf-8") as page:
        page.writelines(f"\n<!-- beside it: {name} {checksums[name]} -->" for name in checksums)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
