"""The data of a factor model: one file or several views, and the annotations of their rows."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from slimbayes.cli import inputs
from slimbayes.cli import options as flags
from slimbayes.cli.request import Request
from slimbayes.data.annotations import align_annotations, list_obs_tables
from slimbayes.data.frames import as_table
from slimbayes.data.labels import as_index, format_label, locate_labels, normalize_names
from slimbayes.data.limits import Kind
from slimbayes.data.row_labels import find_label_columns
from slimbayes.data.views import find_row_labels, wrap_table, wrap_views
from slimbayes.io.readers import Reader, wrap_read_errors

_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")


def read_annotation_files(request: Request) -> tuple[Request, list[pd.DataFrame]]:
    """Read --annotations, and each file that is given in place of a list of its columns."""
    options = request.get_options(flags.AnnotationOptions)
    covariates = request.get_options(flags.CovariateOptions)
    labels = inputs.list_named_columns(request, is_label=True)
    paths = [*options.annotations, *map(Path, (*options.associate, *covariates.covariates))]
    paths = [path for path in paths if path in options.annotations or path.is_file()]
    tables = {path: Reader(path, labels=labels).read() for path in dict.fromkeys(paths)}

    def expand_files(values: tuple[str, ...]) -> tuple[Any, ...]:
        names: list[Any] = []
        for value in values:
            if (table := tables.get(Path(value))) is None:
                names.append(value)
            else:
                names += table.columns.drop(list(find_label_columns(table, ()))).tolist()
        return tuple(dict.fromkeys(names))

    expanded = request.replace_options(
        replace(options, associate=expand_files(options.associate)),
        replace(covariates, covariates=expand_files(covariates.covariates)),
    )
    return expanded, list(tables.values())


def read_samples(request: Request, kind: Kind, annotations: list[pd.DataFrame]) -> Any:
    """Return a table or {view: table}, with the columns of `annotations` that flags name."""
    assert request.file is not None
    named = [n for flag in (True, False) for n in inputs.list_named_columns(request, is_label=flag)]
    if request.file.suffix.lower() == ".h5mu" and kind == "factors" and not request.more_files:
        frames, obs_tables = _read_mudata(request, request.file)
        annotations = [*annotations, *obs_tables]
    elif request.more_files or annotations:
        frames = _read_views(request, [request.file, *request.more_files], kind)
    else:
        return inputs.read_frame(request, request.file, kind)
    frames = {view: _attach_annotations(f, annotations, named) for view, f in frames.items()}
    is_single = len(frames) == 1 and request.file.suffix.lower() != ".h5mu"
    return next(iter(frames.values())) if is_single else frames


def _read_views(request: Request, paths: list[Path], kind: Kind) -> dict[str, pd.DataFrame]:
    """Each view is named after its file. A name in a flag need only be in one of the files."""
    frames: dict[str, pd.DataFrame] = {}
    seen_names: dict[Any, None] = {}
    for path in paths:
        view = Path(path.stem).stem if path.suffix.lower() in _COMPRESSION_SUFFIXES else path.stem
        if view in frames:
            raise ValueError(
                f"Two files give the view {format_label(view)}. Give them different names."
            )
        frames[view] = inputs.read_frame(request, path, kind, seen_names)
    _check_ignored_names(request, as_index(seen_names))
    return frames


def _check_ignored_names(request: Request, known: pd.Index) -> pd.Index:
    ignore = request.get_options(flags.TableOptions).ignore
    return known[locate_labels(known, normalize_names(known, ignore), "column", "ignore")]


def _read_mudata(
    request: Request, path: Path
) -> tuple[dict[str, pd.DataFrame], list[pd.DataFrame]]:
    options = request.get_options(flags.TableOptions)
    with wrap_read_errors(path):
        try:
            import mudata
        except ImportError:
            raise ValueError("Reading .h5mu needs mudata: install slimbayes[mudata].") from None
        if options.transpose:
            raise ValueError("An .h5mu file has its samples in the rows; omit --transpose.")
        data = mudata.read_h5mu(path)
        frames = {view: table.frame for view, table in wrap_views(data, options.layer).items()}
    known = as_index(dict.fromkeys(name for frame in frames.values() for name in frame.columns))
    ignored = _check_ignored_names(request, known)
    frames = {view: frame.drop(columns=ignored, errors="ignore") for view, frame in frames.items()}
    return frames, list_obs_tables(data)


def _attach_annotations(
    frame: pd.DataFrame, annotations: list[pd.DataFrame], named: list[Any]
) -> pd.DataFrame:
    """Add the `named` columns that `frame` lacks. All named columns go last, after any labels."""
    present = [
        name for name in dict.fromkeys(normalize_names(frame.columns, named)) if name in frame
    ]
    columns = {name: frame[name].array for name in present}
    frame = frame.drop(columns=present)
    rows = find_row_labels(frame)
    for table in annotations:
        names = [
            n for n in normalize_names(table.columns, named) if n in table and n not in columns
        ]
        if names:
            aligned = align_annotations(table, rows)
            columns |= {name: as_table(aligned).get_column(name).array for name in names}
    return pd.concat([frame, pd.DataFrame(columns, frame.index)], axis=1) if columns else frame


def pop_annotations(request: Request, data: Any) -> pd.DataFrame:
    """Return the columns of --color-by and --associate, and drop those that `fit` does not need."""
    names = inputs.resolve_annotation_columns(request, inputs.list_nameable_columns(data))
    if not names:
        return pd.DataFrame()
    table = wrap_table(data, arguments=[names])
    annotations = pd.DataFrame({name: table.get_column(name).array for name in names})
    required = [
        name for each in inputs.build_fit_arguments(request, data).values() for name in each
    ]
    for frame in data.values() if isinstance(data, dict) else [data]:
        for name in set(names).intersection(frame.columns).difference(required):
            del frame[name]
    return annotations


def select_annotations(
    request: Request, tables: list[pd.DataFrame], rows: pd.Index
) -> pd.DataFrame:
    """As `pop_annotations`, for a saved fit, whose annotations can only come from files."""
    aligned = [align_annotations(table, rows) for table in tables]
    columns = {name: column.array for table in aligned[::-1] for name, column in table.items()}
    names = inputs.resolve_annotation_columns(request, as_index(columns))
    return pd.DataFrame({name: columns[name] for name in names})
