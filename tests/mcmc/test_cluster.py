"""Fits on a Dask cluster of two worker processes, which these tests start on loopback."""

import _thread
import os
import threading
import time

import joblib
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, Event, LocalCluster, WorkerPlugin

import slimbayes as sb
from slimbayes.mcmc.parallel import check_cancelled, run_tasks

pytestmark = pytest.mark.filterwarnings("ignore::slimbayes.ConvergenceWarning")
DATA = sb.simulate.dag(4, 150, random_state=0).data
BRIEF = {"chains": 3, "draws": 20, "random_state": 0}
MODELS = {
    "chains": lambda: sb.DAG(**BRIEF),
    "orders": lambda: sb.DAG(search="factor", **BRIEF),
    "factors": lambda: sb.Factors(2, **BRIEF),
    "hybrid": lambda: sb.Hybrid(1, **BRIEF),
}


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    quiet = {"scheduler_kwargs": {"dashboard": False}, "silence_logs": 60}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local, **quiet) as cluster,
        Client(cluster) as client,
    ):
        yield client


def count_executed_tasks(client):
    counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
    return sum(counts.values())


def run_on_cluster(client, function):
    before = count_executed_tasks(client)
    with joblib.parallel_config(backend="dask"):
        result = function()
    assert count_executed_tasks(client) > before
    return result


def assert_same_fit(actual, expected):
    xr.testing.assert_identical(actual.posterior_.draws, expected.posterior_.draws)
    xr.testing.assert_identical(actual.posterior_.summary, expected.posterior_.summary)
    assert actual.diagnostics_ == expected.diagnostics_


@pytest.mark.parametrize("name", MODELS)
def test_draws_equal_local_draws(client, name):
    local = MODELS[name]().fit(DATA)
    assert_same_fit(run_on_cluster(client, lambda: MODELS[name]().fit(DATA)), local)


def test_comparison_equals_local_comparison(client):
    models = {name: MODELS[name]() for name in ("chains", "factors")}
    local = sb.compare(models, DATA, cv=2)
    remote = run_on_cluster(client, lambda: sb.compare(models, DATA, cv=2))
    pd.testing.assert_frame_equal(remote, local, check_exact=True)


def test_single_job_runs_on_the_cluster_without_overlap(client):
    def record_interval(_):
        start = time.time()
        time.sleep(0.05)
        return os.getpid(), start, time.time()

    records = run_on_cluster(client, lambda: run_tasks(record_interval, range(3), 1))
    process_ids, starts, ends = zip(*records, strict=True)
    assert os.getpid() not in process_ids
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))


@pytest.mark.usefixtures("default_sigint_handler")
def test_interrupt_stops_running_tasks_and_drops_queued_ones(client):
    started, stopped = Event("started"), Event("stopped")

    def wait_until_cancelled(_):
        started.set()
        for _ in range(6000):
            time.sleep(0.01)
            try:
                check_cancelled()
            except BaseException:
                stopped.set()
                raise

    threading.Thread(target=lambda: started.wait(60) and _thread.interrupt_main()).start()
    with joblib.parallel_config(backend="dask"), pytest.raises(KeyboardInterrupt):
        run_tasks(wait_until_cancelled, range(20), -1)
    assert stopped.wait(30)
    assert client.submit(abs, -1, priority=-100).result(timeout=30) == 1


def test_worker_failure_does_not_change_draws(client, tmp_path):
    marker = tmp_path / "died"

    class KillWorkerOnce(WorkerPlugin):
        """Kills the first worker that finishes a second task, before it returns the result."""

        finished = 0

        def transition(self, key, start, finish, **details):
            self.finished += start == "executing"
            if self.finished == 2 and not marker.exists():
                marker.write_text(str(os.getpid()))
                os._exit(1)

    local, workers = MODELS["chains"]().fit(DATA), set(client.run(os.getpid).values())
    client.register_plugin(KillWorkerOnce(), name="dies")
    with joblib.parallel_config(backend="dask"):
        remote = MODELS["chains"]().fit(DATA)
    client.wait_for_workers(2, timeout=120)
    client.unregister_worker_plugin("dies")
    assert workers - set(client.run(os.getpid).values()) == {int(marker.read_text())}
    assert_same_fit(remote, local)
