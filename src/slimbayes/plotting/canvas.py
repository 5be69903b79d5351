"""Creates and arranges the Matplotlib axes of one figure. Lengths are in points."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.collections import Collection
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox, BboxTransformTo, Transform, offset_copy

from slimbayes.numerics.arrays import Floats
from slimbayes.plotting import style
from slimbayes.plotting.formatting import estimate_text_width

_PADDING, _LINE_HEIGHT, _LEGEND_HANDLE_WIDTH = 7.0, 13.0, 34.0
_MIN_FOOTER_WIDTH, _MAX_FIGURE_INCHES = 330.0, 60.0


class Tooltip(NamedTuple):
    """Artists that form one SVG group, with its ``<title>`` and its ``data-*`` attributes."""

    artists: Sequence[Artist]
    text: str
    data: dict[str, str]


class Canvas:
    """The target of a figure function, which requests axes from it and draws on them.

    Parameters
    ----------
    ax
        The user's axes: one, which is subdivided for several panels, or one for each panel.
        None creates a figure that fits the panels and their labels.
    for_export
        Create a figure that pyplot does not manage and that has no layout engine.

    Attributes
    ----------
    legend, notes
        Labelled artists and sentences that `finalize` draws below the panels. A figure that omits
        part of the result states so in `notes`.
    edge_labels
        Texts that may extend beyond their axes, for which the margins make space.
    tooltips, element_tooltips
        Used by the SVG export. The latter has one text for each element of a collection.
    """

    def __init__(self, ax: Any = None, *, for_export: bool = False) -> None:
        self._user_axes, self.for_export = ax, for_export
        self._inset_bounds: list[Bbox] = []
        self.axes: list[Axes] = []
        self.legend: list[Artist] = []
        self.notes: list[str] = []
        self.edge_labels: list[Artist] = []
        self.tooltips: list[Tooltip] = []
        self.element_tooltips: dict[Collection, Sequence[str]] = {}

    def get_available_size(self) -> Floats | None:
        """Return the size of the user's single axes, or None if the size is not fixed."""
        return style.get_axes_size(self._user_axes) if isinstance(self._user_axes, Axes) else None

    def create_axes(self, width: float, height: float) -> Axes:
        return self.create_grid(1, width, height)[0]

    def create_grid(
        self, panel_count: int, width: float, height: float, column_count: int | None = None
    ) -> list[Axes]:
        """Return axes in row-major order. `width` and `height` exclude ticks and labels."""
        column_count = column_count or choose_column_count(panel_count)
        if (available := self.get_available_size()) is not None:
            column_count = int(np.clip(available[0] // (0.55 * width + 30), 1, column_count))
        column_count = min(column_count, panel_count)
        self._grid_shape = np.array([column_count, math.ceil(panel_count / column_count)])
        self._panel_size = np.array([width, height], float)
        if self._user_axes is None:
            self.axes = self._create_figure(panel_count)
        elif available is not None and panel_count > 1:
            self.axes = self._create_insets(panel_count)
        else:
            self.axes = list(np.ravel(self._user_axes))[:panel_count]
            if len(self.axes) < panel_count:
                raise ValueError(
                    f"This plot has {panel_count} panels, but ax holds {len(self.axes)}."
                )
        for ax in self.axes:
            style.apply_axes_style(ax)
        return self.axes

    def draw_message(self, text: str, ax: Axes | None = None) -> None:
        """Draw `text` in place of an empty figure, or of the empty panel `ax`."""
        ax = ax or self.create_axes(estimate_text_width(text, style.FONT_SIZE) + 40, 50)
        ax.set_axis_off()
        properties: dict[str, Any] = {"size": style.FONT_SIZE, "ha": "center", "va": "center"}
        ax.text(0.5, 0.5, text, transform=ax.transAxes, color=style.GREY, **properties)

    def add_tooltip(self, artists: Sequence[Artist], text: str, **data: str) -> None:
        self.tooltips.append(Tooltip(artists, text, data))

    def finalize(self) -> Any:
        """Arrange the panels and draw the footer. Return the axes, or an array of several."""
        by_panel: Floats = np.array([_measure_margins(ax, self.edge_labels) for ax in self.axes])
        margins = by_panel.max(axis=0) + _PADDING
        if self._user_axes is None:
            self._fit_figure_size(margins)
        else:
            if self._inset_bounds:
                self._set_inset_bounds(margins)
            parent: Any = self._user_axes if self._inset_bounds else self.axes[-1]
            offset = 0 if self._inset_bounds else -margins[0, 1]
            _, draw_footer = self._prepare_footer(style.get_axes_size(parent)[0] + margins[0, 0])
            draw_footer(parent, offset_copy(parent.transAxes, parent.figure, 0, offset, "points"))
        return self.axes[0] if len(self.axes) == 1 else np.array(self.axes)

    def _create_figure(self, panel_count: int) -> list[Axes]:
        size = tuple(self._panel_size * self._grid_shape / 72)
        if self.for_export:
            figure = Figure(size, dpi=72)
        else:
            from matplotlib import pyplot  # Deferred: importing it is slow and selects a backend.

            figure = pyplot.figure(figsize=size, layout="none")
        figure.subplots_adjust(0, 0, 1, 1, 0, 0)
        grid = figure.add_gridspec(*self._grid_shape[::-1])
        return [figure.add_subplot(grid[index]) for index in range(panel_count)]

    def _fit_figure_size(self, margins: Floats) -> None:
        """Grow the figure around its panels by `margins` and the height of the footer."""
        figure: Any = self.axes[0].figure
        spacing = margins.sum(axis=0)
        grid_width, grid_height = (self._panel_size + spacing) * self._grid_shape
        width = max(grid_width, _MIN_FOOTER_WIDTH if self.legend or self.notes else 0)
        footer_height, draw_footer = self._prepare_footer(width)
        size = np.array([width, grid_height + footer_height])
        side = (width - grid_width) / 2
        lower_left = (margins[0] + [side, footer_height]) / size
        upper_right = 1 - (margins[1] + [side, 0]) / size
        figure.subplots_adjust(*lower_left, *upper_right, *(spacing / self._panel_size))
        if not self.for_export:
            size *= min(1, 72 * _MAX_FIGURE_INCHES / size.max())
            # The engine makes space for titles and labels that the user adds afterwards.
            left, bottom = side / width, footer_height / size[1]
            figure.set_layout_engine("constrained", rect=(left, bottom, 1 - 2 * left, 1 - bottom))
        figure.set_size_inches(size / 72)
        draw_footer(figure, offset_copy(figure.transFigure, figure, 0, footer_height, "points"))

    def _create_insets(self, panel_count: int) -> list[Axes]:
        parent = self._user_axes
        parent.set_axis_off()
        self._inset_bounds = [Bbox.unit() for _ in range(panel_count)]
        self._set_inset_bounds(np.full((2, 2), 20.0))
        transforms = [BboxTransformTo(bounds) + parent.transAxes for bounds in self._inset_bounds]
        return [parent.inset_axes((0, 0, 1, 1), transform=each) for each in transforms]

    def _set_inset_bounds(self, margins: Floats) -> None:
        cell = 1 / self._grid_shape
        margins = margins / style.get_axes_size(self._user_axes)
        margins *= np.minimum(1, 0.75 * cell / margins.sum(axis=0))
        for index, bounds in enumerate(self._inset_bounds):
            row, column = divmod(index, self._grid_shape[0])
            origin = cell * (column, self._grid_shape[1] - 1 - row)
            bounds.set_points(np.array([origin + margins[0], origin + cell - margins[1]]))

    def _prepare_footer(self, width: float) -> tuple[float, Callable[[Any, Transform], None]]:
        """Return the footer's height, and a function that draws it below a transform's (0.5, 0)."""
        font_size, labels = style.SMALL_FONT_SIZE, [str(each.get_label()) for each in self.legend]
        label_width = max((estimate_text_width(label, font_size) for label in labels), default=0)
        row_count = math.ceil(len(labels) / max(1, width // (label_width + _LEGEND_HANDLE_WIDTH)))
        lines = textwrap.wrap(" ".join(self.notes), max(20, int(width / (0.58 * font_size))))

        def draw_footer(parent: Any, transform: Transform) -> None:
            if labels:
                style.add_literal_legend(
                    parent,
                    self.legend,
                    labels,
                    ncols=math.ceil(len(labels) / row_count),
                    bbox_to_anchor=(0.5, 0),
                    bbox_transform=transform,
                    columnspacing=1.2,
                    fontsize=font_size,
                )
            if lines:
                below = offset_copy(transform, parent.figure, 0, -legend_height - 2, "points")
                properties = {"size": font_size, "color": style.GREY, "ha": "center", "va": "top"}
                parent.text(0.5, 0, "\n".join(lines), transform=below, **properties)

        legend_height = _LINE_HEIGHT * row_count + 3 * bool(labels)
        return legend_height + _LINE_HEIGHT * len(lines) + 2, draw_footer


def choose_column_count(panel_count: int) -> int:
    return 4 if panel_count > 9 else 2 if panel_count == 4 else 3


def choose_curve_width(panel_count: int) -> int:
    """Return the width of each of `panel_count` panels that hold curves."""
    return 260 if panel_count == 1 else 120 if choose_column_count(panel_count) == 4 else 150


def _measure_margins(ax: Axes, labels: Sequence[Artist]) -> Floats:
    """Return [[left, bottom], [right, top]]: how far ticks, labels and insets extend from `ax`."""
    renderer = RendererAgg(1, 1, ax.figure.dpi)
    extra_artists = [*ax.child_axes, *(label for label in labels if label.axes is ax)]
    outer: Any = ax.get_tightbbox(renderer, bbox_extra_artists=extra_artists)
    return np.array([ax.bbox.min - outer.min, outer.max - ax.bbox.max]) * 72 / ax.figure.dpi
