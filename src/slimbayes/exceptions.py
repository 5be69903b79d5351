"""Warning classes, and the findings that `check()` returns."""

from dataclasses import dataclass
from typing import Literal


class DataWarning(UserWarning):
    """Part of the input was excluded, or was interpreted in a way that the user should verify."""


class ConvergenceWarning(UserWarning):
    """The chains did not converge, or sampling was interrupted."""


class ModelWarning(UserWarning):
    """A check of the fitted model failed, which limits how far its results can be trusted."""


@dataclass(frozen=True)
class Finding:
    """One result of the checks of the data and of the fit.

    Attributes
    ----------
    kind
        A stable identifier, such as ``"curved"`` or ``"constant_column"``.
    message
        A description that names the variables concerned and the recommended action.
    level
        ``"warning"`` limits how far the result can be trusted; ``"note"`` only informs.
    """

    kind: str
    message: str
    level: Literal["warning", "note"] = "warning"

    def __str__(self) -> str:
        return self.message
