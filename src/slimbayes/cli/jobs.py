"""The implementation of the commands: validate the inputs, fit, then print and write."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import slimbayes as sb
from slimbayes.cli import inputs, samples
from slimbayes.cli import options as flags
from slimbayes.cli.messages import print_message
from slimbayes.cli.output_directory import FIT, PAGE_SUFFIXES, REPORT, reserve_directory
from slimbayes.cli.request import Request
from slimbayes.cli.results import Results
from slimbayes.cli.scheduler import use_scheduler
from slimbayes.cli.tables import print_table, write_csv
from slimbayes.cli.validation import build_schema, validate_candidates, validate_output_flags
from slimbayes.data.column_types import CATEGORICAL
from slimbayes.data.labels import find_indices, normalize_names

_COMPARISON_TABLE = "comparison.csv"
_DIABETES_NAMES = {
    "bp": "blood_pressure",
    "s2": "ldl",
    "s3": "hdl",
    "s5": "log_triglycerides",
    "s6": "glucose",
    "target": "progression",
}


def fit_file(request: Request, estimator_name: str) -> None:
    model = getattr(sb, estimator_name)(**inputs.get_common_options(request))
    model.set_params(**inputs.read_flags(request, model.get_params()))
    validate_output_flags(request, estimator_name)
    results = _create_results(request, model, bool(request.get_options(flags.TableOptions).group))
    with _reserve_output(request, results.file_names) as directory:
        request, annotation_tables = samples.read_annotation_files(request)
        frame = samples.read_samples(request, model._kind, annotation_tables)
        results = _add_annotations(request, results, samples.pop_annotations(request, frame))
        fit_arguments = inputs.build_fit_arguments(request, frame)
        if (column_types := inputs.read_column_types(request, frame)) is not None:
            model.set_params(column_types=column_types)
        if results.needs_network:
            results.validate(
                build_schema(frame, model._kind, model.log, column_types, fit_arguments)
            )
        with use_scheduler(request.get_options(flags.SamplingOptions).scheduler):
            model.fit(frame, **fit_arguments)
        replace(results, history={"X": frame, **fit_arguments}).print_and_write(directory)
    _raise_if_partial(model)


def fit_demo(request: Request) -> None:
    from sklearn.datasets import load_diabetes

    # Total cholesterol and its ratio to HDL are deterministic functions of other columns.
    frame = load_diabetes(as_frame=True, scaled=False).frame.drop(columns=["s1", "s4"])
    frame = frame.rename(columns=_DIABETES_NAMES)
    # The source does not say which code is which sex, so the levels keep the codes.
    frame["sex"] = frame["sex"].astype(int).astype("category")
    first, last = ["age", "sex"], ["progression"]
    tiers = [first, [name for name in frame.columns if name not in first + last], last]
    sampling = request.get_options(flags.SamplingOptions)
    options = inputs.get_common_options(request)
    options["random_state"] = sampling.seed or 0
    model = sb.DAG(tiers=tiers, forbidden=[("age", "sex"), ("sex", "age")], **options)
    results = _create_results(request, model, has_groups=False)
    with _reserve_output(request, results.file_names) as directory:
        print_message(
            f"{len(frame)} diabetes patients (Efron, Hastie, Johnstone and Tibshirani, 2004). Age "
            "and sex come first, and the progression of the disease a year later comes last."
        )
        with use_scheduler(sampling.scheduler):
            model.fit(frame)
        results.print_and_write(directory)
    if directory is None:
        print_message("Add -o demo for a report to open in a browser.")
    print_message("For your own table, and the options that the checks name: slimbayes dag FILE")
    _raise_if_partial(model)


def rebuild_report(request: Request) -> None:
    fit_path = request.file
    if fit_path is None or not fit_path.is_file():
        raise ValueError(f"There is no file {fit_path}. Give a saved fit, such as out/{FIT}.")
    model = sb.load(fit_path)
    results = _create_results(request, model, len(model.posterior_.schema.groups) > 0)
    if not hasattr(model, "edges") and (results.has_effects or results.needs_network):
        raise ValueError(
            "--effect, --effects, --reference and the flags of experiments need a network, but "
            "this is a factor model."
        )
    results.validate(model.posterior_.schema)
    expanded, tables = samples.read_annotation_files(request)
    if tables or results.has_associations or request.get_options(flags.ColorOptions).color_by:
        if not (hasattr(model, "scores_") and tables):
            raise ValueError(
                "--associate and --color-by need a fit with factors, and a file of annotations "
                "(--annotations)."
            )
        annotations = samples.select_annotations(expanded, tables, model.posterior_.labels["row"])
        results = _add_annotations(expanded, results, annotations)
    path = request.get_options(flags.OutputOptions).output or fit_path.with_name(REPORT)
    file_names = [name for name in results.file_names if name != FIT]
    if path.suffix.lower() in PAGE_SUFFIXES:
        path, file_names = path.parent, [path.name]
    with _reserve_output(request, file_names, path) as directory:
        results.print_and_write(directory, file_names)


def compare_models(request: Request) -> None:
    from slimbayes.cli.candidates import MODEL_PARAMETERS, build_candidates
    from slimbayes.plotting.report import report_comparison

    comparison = request.get_options(flags.ComparisonOptions)
    model_options = inputs.read_flags(request, set().union(*MODEL_PARAMETERS.values()))
    common_options = inputs.get_common_options(request)
    run_options = {name: common_options.pop(name) for name in ("n_jobs", "progress")}
    run_options["random_state"] = common_options.pop("random_state") or 0
    with _reserve_output(request, [_COMPARISON_TABLE, REPORT]) as directory:
        has_network = {"dag", "hybrid"} & set(comparison.model)
        request, tables = samples.read_annotation_files(request)
        frame = samples.read_samples(request, "network" if has_network else "factors", tables)
        fit_arguments = inputs.build_fit_arguments(request, frame)
        column_types = inputs.read_column_types(request, frame)
        schema = build_schema(frame, "factors", common_options["log"], column_types, fit_arguments)
        categorical = schema.names[schema.column_types == CATEGORICAL]
        models = build_candidates(
            comparison, model_options, fit_arguments, len(schema.names), categorical
        )
        for model in models.values():
            model.set_params(**common_options)
        validate_candidates(models.values(), schema)
        print_message(f"Comparing {', '.join(models)}.")
        cv = int(comparison.cv) if float(comparison.cv).is_integer() else comparison.cv
        with use_scheduler(request.get_options(flags.SamplingOptions).scheduler):
            ranking = sb.compare(
                models, frame, cv, column_types=column_types, **fit_arguments, **run_options
            )
        table = pd.DataFrame(ranking).reset_index()
        try:
            print_table(table)
            print_message(ranking.verdict)
        finally:
            if directory is not None:
                directory.write({
                    _COMPARISON_TABLE: partial(write_csv, table),
                    REPORT: partial(report_comparison, ranking),
                })  # fmt: skip


def _reserve_output(request: Request, file_names: list[str], path: Path | None = None) -> Any:
    output = request.get_options(flags.OutputOptions)
    input_paths = inputs.list_input_paths(request)
    return reserve_directory(path or output.output, file_names, input_paths, output.force)


def _create_results(request: Request, model: Any, has_groups: bool) -> Results:
    return Results(
        model,
        request.get_options(flags.SummaryOptions),
        has_groups,
        experiments=request.get_options(flags.ExperimentOutputOptions),
        horizons=request.get_options(flags.HorizonOptions),
        has_effects=request.get_options(flags.GraphOutputOptions).effects,
        reference=inputs.read_flags(request, ["reference"]).get("reference"),
        effect_options=request.get_options(flags.EffectOptions),
        has_associations=bool(request.get_options(flags.AnnotationOptions).associate),
    )


def _add_annotations(request: Request, results: Results, annotations: pd.DataFrame) -> Results:
    """`annotations` has the columns of `resolve_annotation_columns`, in the order of the rows."""
    if color_by := request.get_options(flags.ColorOptions).color_by:
        [name] = normalize_names(annotations.columns, [color_by])
        column = annotations.iloc[:, find_indices(annotations.columns, [name])[0]]
        results = replace(results, color_labels=column.array)
    if results.has_associations:
        from slimbayes.factors.associations import list_contrasts

        count = len(request.get_options(flags.AnnotationOptions).associate)
        results = replace(results, associated=annotations.iloc[:, :count])
        list_contrasts(results.associated)  # Raises before sampling if no column can be used.
    return results


def _raise_if_partial(model: Any) -> None:
    if model.diagnostics_.partial:
        raise KeyboardInterrupt
