"""Colours, fonts and axis styling shared by all figures. Lengths are in points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from slimbayes.numerics.arrays import Floats
from slimbayes.plotting.formatting import estimate_text_width

# The Okabe-Ito palette, which is distinguishable under common colour vision deficiencies.
BLUE, VERMILION, GREEN, ORANGE = "#0072b2", "#d55e00", "#009e73", "#e69f00"
PURPLE, SKY_BLUE = "#cc79a7", "#56b4e9"
FOREGROUND, GREY, LIGHT_GREY, WHITE = "#1f2933", "#6b7785", "#d5dae0", "#ffffff"
CATEGORY_COLORS = (BLUE, ORANGE, GREEN, PURPLE, SKY_BLUE, VERMILION, FOREGROUND)
ORDERED_COLORS = ("#fdc527", "#f07f4f", "#c5407e", "#7e03a8", "#0d0887")  # from "plasma"
# 7 and 5 are coprime, so cycling through colours and markers gives 35 distinct pairs.
CATEGORY_MARKERS = ("o", "s", "^", "D", "v")
PROBABILITY_COLORMAP = LinearSegmentedColormap.from_list(
    "probability", [WHITE, "#a9d3ec", "#2f8cc4", "#073763"]
)
SIGNED_COLORMAP = LinearSegmentedColormap.from_list(
    "signed", ["#8f3500", "#ee9450", WHITE, "#5aa9d6", "#06457a"], N=255
)

_MAX_EXPORTED_TICKS = 8

FONT_SIZE, SMALL_FONT_SIZE = 9.0, 8.0
DASHED, DOTTED = (0, (3.5, 2.0)), (0, (1.0, 1.8))
REFERENCE_LINE: dict[str, Any] = {"color": GREY, "linewidth": 0.7, "linestyle": DASHED, "zorder": 1}
#: Properties for any text that contains a user's label: ``$x$`` is not parsed as mathtext or TeX.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def get_sign_color(value: float) -> str:
    return VERMILION if value < 0 else BLUE


def get_edge_color(edge: Any) -> str:
    """`edge` has a `weight`, and `has_sign`, which is false if its sign would mislead."""
    return get_sign_color(edge.weight) if edge.has_sign else GREEN


def get_axes_size(ax: Axes) -> Floats:
    """Return the current width and height of `ax` in points."""
    return np.asarray(ax.bbox.size) * 72 / ax.figure.dpi


def apply_axes_style(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=SMALL_FONT_SIZE, length=3)
    for axis, length in zip((ax.xaxis, ax.yaxis), get_axes_size(ax), strict=True):
        bin_count = int(np.clip(length / 28, 4, 8))
        axis.set_major_locator(MaxNLocator(bin_count, steps=[1, 2, 5, 10]))
        axis.get_offset_text().set_fontsize(SMALL_FONT_SIZE)


def label_axes(ax: Axes, x: str = "", y: str = "", title: str = "") -> None:
    ax.set_xlabel(x, size=FONT_SIZE, **LITERAL_TEXT)
    ax.set_ylabel(y, size=FONT_SIZE, **LITERAL_TEXT)
    if title:
        ax.set_title(title, loc="left", y=1, pad=5, size=FONT_SIZE, weight="bold", **LITERAL_TEXT)


def set_category_ticks(
    ax: Axes, axis: Literal["x", "y"], names: Sequence[str], *, for_export: bool = False
) -> None:
    """Label positions 0, 1, ... with `names`, from the left or the top, in a font that fits.

    With `for_export`, only the widest names get ticks, which determine the margins. The others are
    plain text in the same style, which Matplotlib creates and draws several times faster.
    """
    spacing = get_axes_size(ax)["xy".index(axis)] / len(names)
    font_size = float(np.clip(0.85 * spacing, 1, SMALL_FONT_SIZE))
    ax.tick_params(axis, bottom=False, left=False, pad=1, labelsize=font_size)
    widths = np.array([estimate_text_width(name, font_size) for name in names])
    properties = dict(LITERAL_TEXT)
    if axis == "x" and widths.max() > spacing - 1:
        properties |= {"rotation": 90, "rotation_mode": "anchor", "ha": "right", "va": "center"}
    ticks = np.sort(np.argsort(-widths)[: _MAX_EXPORTED_TICKS if for_export else None])
    target = ax.xaxis if axis == "x" else ax.yaxis
    template = target.set_ticks(ticks, [names[index] for index in ticks], **properties)[0].label1
    for index in np.setdiff1d(range(len(names)), ticks).tolist():
        x, y = (index, 0) if axis == "x" else (0, index)
        ax.text(x, y, names[index], **properties).update_from(template)
    if axis == "x":
        ax.set_xlim(-0.5, len(names) - 0.5)
    else:
        ax.set_ylim(len(names) - 0.5, -0.5)


def draw_band(ax: Axes, x: ArrayLike, lower: ArrayLike, upper: ArrayLike, color: str) -> None:
    ax.fill_between(x, lower, upper, color=color, alpha=0.22, linewidth=0)


def add_colorbar(ax: Axes, mappable: ScalarMappable, label: str) -> None:
    """Frame `ax`, and put a colour bar at its upper right."""
    ax.spines[:].set_visible(True)
    width, height = get_axes_size(ax)
    relative_height = min(1, 150 / height)
    inset = ax.inset_axes((1 + 10 / width, 1 - relative_height, 8 / width, relative_height))
    colorbar = ax.figure.colorbar(mappable, cax=inset, ticks=MaxNLocator(5, steps=[1, 2, 5, 10]))
    colorbar.set_label(label, size=SMALL_FONT_SIZE, **LITERAL_TEXT)
    inset.tick_params(labelsize=SMALL_FONT_SIZE, length=2)


def create_legend_handle(label: str, color: str, **properties: Any) -> Line2D:
    return Line2D([], [], label=label, color=color, **{"markersize": 5, **properties})


def add_literal_legend(
    parent: Any, handles: Sequence[Any], labels: Sequence[str], **properties: Any
) -> None:
    """Add a centred legend to axes or a figure, with `labels` drawn exactly as they are."""
    blanks = [" "] * len(labels)  # Matplotlib omits labels that start with an underscore.
    properties |= {"loc": "upper center", "borderaxespad": 0, "frameon": False}
    legend = parent.legend(handles, blanks, **properties)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL_TEXT)
