"""Loading of a saved fit as an estimator."""

from __future__ import annotations

from typing import Any

import slimbayes
from slimbayes.io.atomic import PathLike
from slimbayes.io.netcdf import read_fit

_MODELS = ("DAG", "Factors", "Hybrid")
# Format 1 predates these parameters. The values are those that describe its fits.
_FORMAT_1_PARAMETERS = {"mechanism": "linear", "column_types": "continuous", "sparsity": "exact"}


def load(path: PathLike) -> Any:
    """Load a fit that `save` or the command line wrote.

    Nothing in the file is run as code.

    Parameters
    ----------
    path
        The file, such as ``out/fit.nc``.

    Returns
    -------
    DAG, Factors or Hybrid
        Fitted, with the parameters, tables, plots and scores of the original.

    Raises
    ------
    ValueError
        If the file is not a saved fit, is damaged, or comes from a newer version.
    """
    posterior, name, params, file_format = read_fit(path)
    model = getattr(slimbayes, name)() if name in _MODELS else None
    if model is None or not set(params) <= set(model.get_params()):
        raise ValueError(
            f"{path} holds a model or a setting that slimbayes {slimbayes.__version__} does not "
            f"have. It was fitted by version {posterior.version}: upgrade slimbayes to load it."
        )
    if file_format == 1:
        params |= {key: value for key, value in _FORMAT_1_PARAMETERS.items() if hasattr(model, key)}
    return model.set_params(**params)._set_posterior(posterior)
