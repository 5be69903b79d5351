"""Detection of tables that are not samples by variables."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.labels import format_label, format_labels
from slimbayes.data.number_parsing import parse_numbers
from slimbayes.numerics.arrays import Floats

_MAX_LONG_COLUMNS = 6
_MIN_LONG_SAMPLES = 5
_MIN_LONG_FILL = 0.8
_LONG_NAME = re.compile(
    r"values?|variables?|measure(ment)?|feature|gene|protein|analyte|item|parameter|name|key",
    re.IGNORECASE,
)
_EDGE_LABEL_COUNT = 20  # annotations precede or follow the samples
# Labels that featureCounts, RSEM, HTSeq, STAR and DESeq2 write beside the counts.
_ANNOTATION = re.compile(
    r"(gene|transcript|effective|exon)[ ._]?length|entrez[ ._]?(gene)?[ ._]?(id)?|basemean"
    r"|log2foldchange|__(no_feature|ambiguous|too_low_aqual|not_aligned|alignment_not_unique)"
    r"|n_(unmapped|multimapping|nofeature|ambiguous)"
)
_COORDINATES = ("chr", "chrom", "chromosome", "start", "end", "strand", "length", "width")
_MIN_GENOMIC_POSITION = 10_000


def check_annotations(frame: pd.DataFrame, excluded: Collection[Any]) -> None:
    """Raise if gene annotations, other than `excluded`, are among the columns or the rows."""
    for axis, noun in ((1, "columns"), (0, "rows")):
        labels = frame.axes[axis]
        ends = [*range(len(labels))[:_EDGE_LABEL_COUNT], *range(len(labels))[-_EDGE_LABEL_COUNT:]]
        indices = {str(labels[i]).casefold(): i for i in ends if labels[i] not in excluded}
        # A column named gene_length is a variable unless the table also has a row for each gene.
        is_gene_axis = axis == 0 or frame.shape[0] > 100 * frame.shape[1]
        matches = [name for name in indices if _ANNOTATION.fullmatch(name)]
        matches = [name for name in matches if is_gene_axis or name.startswith(("__", "n_"))]
        if _has_coordinates(frame, indices, axis) or (axis == 0 and "length" in indices):
            matches += [name for name in indices if name in _COORDINATES]
        if matches:
            found = format_labels(labels[sorted(indices[name] for name in matches)])
            raise ValueError(
                f"The {noun} {found} look like gene annotations or summaries, not measurements. "
                "Leave them out (--ignore, or ignore= in read_table); if genes are in the rows of "
                "the file, also transpose it (--transpose)."
            )


def _has_coordinates(frame: pd.DataFrame, indices: dict[str, int], axis: int) -> bool:
    if "start" not in indices or "end" not in indices:
        return False
    if {"chr", "strand"} <= set(indices):
        return True
    pair = frame.take([indices["start"], indices["end"]], axis=axis)
    start, end = (parse_numbers(cells)[0] for _, cells in (pair if axis else pair.T).items())
    is_interval = (end >= start) & (start == np.floor(start))
    return bool(is_interval.all() and np.median(start) > _MIN_GENOMIC_POSITION)


def check_long_format(
    frame: pd.DataFrame, named: Collection[Any], declared: Collection[Any]
) -> None:
    """Raise if there is one value for each sample and each level of a text column.

    `named` columns are per-row arguments, and `declared` ones have a type in `column_types`.
    """
    if not 3 <= frame.shape[1] <= _MAX_LONG_COLUMNS:
        return
    numeric = [name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"]
    keys = [name for name, dtype in frame.dtypes.items() if dtype.kind in "OU"]
    keys = [name for name in keys if name not in declared]
    if not numeric or not keys:
        return
    value = max(reversed(numeric), key=lambda name: frame[name].nunique())
    for key in sorted(keys, key=lambda name: (not _is_long_name(name), frame[name].nunique())):
        if (frame.shape[1] > 3 or key in named) and not (
            _is_long_name(key) or _is_long_name(value)
        ):
            continue  # a factorial design with one replicate has the same structure
        identifiers = [name for name in frame.columns if name not in (key, value)]
        if frame.duplicated([*identifiers, key]).any():
            return
        sample_count, key_count = (~frame.duplicated(identifiers)).sum(), frame[key].nunique()
        is_filled = len(frame) >= _MIN_LONG_FILL * sample_count * key_count
        if is_filled and sample_count >= _MIN_LONG_SAMPLES and key_count > 1:
            raise ValueError(
                f"The table looks like long format: column {format_label(key)} names the variable "
                f"and {format_label(value)} holds its value. A fit needs a column for each "
                f"variable: in pandas, table.pivot(index={identifiers!r}, columns={key!r}, "
                f"values={value!r}); in R, pivot_wider."
            )


def _is_long_name(name: Any) -> bool:
    return _LONG_NAME.fullmatch(str(name)) is not None


def check_symmetry(values: Floats) -> None:
    """Raise if `values` is a symmetric matrix, or one triangle of it."""
    if values.shape[0] != values.shape[1]:
        return
    for rows in iter_chunks(*values.shape):
        block, mirrored = values[rows], values[:, rows].T
        if (abs(block - mirrored) > 1e-6 * abs(block)).any():
            return
    is_correlation = np.allclose(np.diag(values), 1)
    kind = "a correlation matrix" if is_correlation else "a covariance matrix or distance matrix"
    raise ValueError(
        f"The table is square and symmetric, so it looks like {kind}. A fit needs the "
        "observations, with a row for each sample and a column for each variable."
    )
