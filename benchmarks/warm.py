"""Importing this module loads every model's kernels, for the subprocesses that are forked later."""

import slimbayes as sb
from benchmarks.timing import warm_up_kernels

for _model_class in (sb.DAG, sb.Factors, sb.Hybrid):
    warm_up_kernels(_model_class)
warm_up_kernels(sb.DAG, search="factor")
for _kernel in ("rbf", "matern32"):
    warm_up_kernels(sb.Factors, prior="gp", kernel=_kernel)
