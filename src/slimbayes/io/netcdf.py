"""A fit as one netCDF-4 file. docs/results.md describes the format."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5netcdf
import h5py
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from slimbayes import __version__
from slimbayes.data.schema import Schema
from slimbayes.exceptions import Finding
from slimbayes.io.atomic import PathLike, replace_atomically
from slimbayes.io.parameters import deserialize_value, serialize_value
from slimbayes.mcmc.diagnostics import Diagnostics
from slimbayes.posterior import Posterior

FORMAT = 2
_GROUPS = ("draws", "summary")
# For smaller arrays, the chunk index of a compressed array costs more than compression saves.
_MIN_COMPRESSED_BYTES = 16_384
# JSON has no literal for NaN or infinity, so they are written as {_FLOAT_KEY: "Infinity"}.
_FLOAT_KEY = "$float"


class SavedFit(NamedTuple):
    posterior: Posterior
    model_name: str
    params: dict[str, Any]
    file_format: int


def write_fit(
    path: PathLike, posterior: Posterior, model_name: str, params: Mapping[str, Any]
) -> None:
    """Save a fit. h5netcdf is used directly because xarray's writer is slow to import."""
    header = _encode_header(_build_header(posterior, model_name, params))
    # The file is built in memory: HDF5 can crash after a failed write, and locks files on NFS.
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs["slimbayes_format"] = FORMAT
        file.attrs["checksum"] = zlib.crc32(header)
        file.dimensions = {"byte": len(header)}
        _write_variable(file, "header", ("byte",), np.frombuffer(header, np.uint8))
        for name in _GROUPS:
            dataset, group = getattr(posterior, name), file.create_group(name)
            group.dimensions = dict(dataset.sizes)
            for key, variable in dataset.variables.items():
                _write_variable(group, key, variable.dims, variable.to_numpy())
    with replace_atomically(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())


def read_fit(path: PathLike) -> SavedFit:
    """Load a fit. A foreign, damaged or newer file raises ValueError."""
    with Path(path).expanduser().open("rb") as stream:
        try:
            return _parse_fit(stream)
        except _InvalidFitError as error:
            raise ValueError(f"{path} {error}") from None
        except (OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
            # h5py reports corruption as any of these, depending on its offset.
            raise ValueError(f"{path} {_DAMAGED}") from error


class _InvalidFitError(Exception):
    """Its message is a predicate, to which `read_fit` prepends the path."""


_DAMAGED = "is damaged or incomplete. Copy it again from where it was saved, or fit again."
_FOREIGN = "is not a saved slimbayes fit. Give a file written by save(), such as fit.nc."


def _parse_fit(stream: IO[bytes]) -> SavedFit:
    """Read only raw arrays: netCDF's dimension references have no checksum and can hang HDF5."""
    if stream.read(4) != b"\x89HDF":
        raise _InvalidFitError(_FOREIGN)
    with h5py.File(stream, "r") as file:
        if "slimbayes_format" not in file.attrs:
            raise _InvalidFitError(_FOREIGN)
        if (file_format := file.attrs["slimbayes_format"].item()) > FORMAT:
            raise _InvalidFitError(
                f"was saved by a newer slimbayes, in format {file_format}; version {__version__} "
                f"reads format {FORMAT}. Upgrade slimbayes to load it."
            )
        encoded = _read_verified(file["header"], file.attrs["checksum"].item()).tobytes()
        header = json.loads(encoded, object_hook=_decode_float)
        draws, summary = (_read_group(file[name], header["groups"][name]) for name in _GROUPS)
    posterior = Posterior(
        schema=Schema.from_json(json.dumps(header["schema"])),
        draws=draws,
        summary=summary,
        diagnostics=Diagnostics(**deserialize_value(header["diagnostics"])),
        seed=header["seed"],
        n_rows=header["n_rows"],
        labels=deserialize_value(header["labels"]),
        findings=tuple(Finding(**finding) for finding in header["findings"]),
        version=header["version"],
    )
    params = deserialize_value(header["params"])
    return SavedFit(posterior, header["model"], params, file_format)


def _encode_header(header: dict[str, Any]) -> bytes:
    tagged = json.loads(json.dumps(header), parse_constant=lambda name: {_FLOAT_KEY: name})
    return json.dumps(tagged, allow_nan=False).encode()


def _decode_float(json_object: dict[str, Any]) -> Any:
    return float(json_object[_FLOAT_KEY]) if _FLOAT_KEY in json_object else json_object


def _build_header(
    posterior: Posterior, model_name: str, params: Mapping[str, Any]
) -> dict[str, Any]:
    params = dict(params)
    if isinstance(params.get("random_state"), np.random.Generator | np.random.RandomState):
        params["random_state"] = posterior.seed  # The seed drawn from the generator.
    return {
        "model": model_name,
        "version": posterior.version,
        "seed": int(posterior.seed),
        "n_rows": int(posterior.n_rows),
        "params": serialize_value(params),
        "schema": json.loads(posterior.schema.to_json()),
        "labels": serialize_value(posterior.labels),
        "diagnostics": serialize_value(asdict(posterior.diagnostics)),
        "findings": [asdict(finding) for finding in posterior.findings],
        "groups": {name: _describe_group(getattr(posterior, name)) for name in _GROUPS},
    }


def _describe_group(dataset: xr.Dataset) -> dict[str, Any]:
    variables = {
        name: {
            "dims": variable.dims,
            "dtype": variable.dtype.name,
            "attrs": serialize_value(variable.attrs),
            "checksum": _compute_checksum(variable.to_numpy()),
        }
        for name, variable in dataset.variables.items()
    }
    return {
        "variables": variables,
        "coords": [*dataset.coords],
        "attrs": serialize_value(dataset.attrs),
    }


def _write_variable(group: Any, name: str, dims: tuple[Any, ...], values: NDArray[Any]) -> None:
    compression = (
        {"compression": "gzip", "compression_opts": 1}
        if values.nbytes > _MIN_COMPRESSED_BYTES
        else {}
    )
    is_boolean = values.dtype == bool  # netCDF has no such type; this is xarray's convention
    stored = values.view(np.int8) if is_boolean else values
    variable = group.create_variable(name, dims, data=stored, **compression)
    if is_boolean:
        variable.attrs["dtype"] = "bool"


def _read_group(group: h5py.Group, description: dict[str, Any]) -> xr.Dataset:
    variables = {}
    for name, metadata in description["variables"].items():
        renamed = f"_nc4_non_coord_{name}"  # Used if a dimension has the same name.
        values = _read_verified(group[renamed if renamed in group else name], metadata["checksum"])
        variables[name] = (
            metadata["dims"],
            values.view(metadata["dtype"]),
            deserialize_value(metadata["attrs"]),
        )
    dataset = xr.Dataset(variables, attrs=deserialize_value(description["attrs"]))
    return dataset.set_coords(description["coords"])


def _read_verified(stored: h5py.Dataset, checksum: int) -> NDArray[Any]:
    """Read an array and verify its checksum; HDF5 would not detect a flipped bit."""
    values: NDArray[Any] = stored[...]
    if _compute_checksum(values) != checksum:
        raise _InvalidFitError(_DAMAGED)
    return values


def _compute_checksum(values: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)
