"""`make bench-product`: start-up, the commands, and every feature at three sizes."""

import statistics
import subprocess
import sys
import tempfile
import warnings

import cyclopts
import jax

from benchmarks.features import FEATURES
from benchmarks.measure import isolated
from benchmarks.report import Row, chosen, duration, judged, print_table
from benchmarks.stopwatch import seconds

COMPILING = "/jax/core/compile/backend_compile_duration"
STARTS = 5
LONGEST_IMPORT, LONGEST_FIRST_POSTERIOR = 0.5, 2.0
START_UP = """
import time, jax, numpy as np
x = np.random.default_rng(0).normal(size=(20, 5))
start = time.perf_counter()
import nnkernels as nk
imported = time.perf_counter()
net = nk.Sequential(nk.Dense(w_std=1.4, b_std=0.1), nk.Relu(), nk.Dense())
loaded = time.perf_counter()
net.kernels(x)
nk.GP(nk.NNGP(net), 0.01).condition(x, x[:, 0]).predict(x[:7] + 1).var.block_until_ready()
print(imported - start, loaded - start, time.perf_counter() - imported)
"""


def start_up_rows() -> list[Row]:
    runs = [subprocess.check_output([sys.executable, "-c", START_UP]) for _ in range(STARTS)]
    columns = zip(*(map(float, run.split()) for run in runs), strict=True)
    imported, loaded, posterior = map(statistics.median, columns)
    return [
        ("`import nnkernels`, after JAX", judged(duration(imported), imported < LONGEST_IMPORT)),
        ("that, and describing a network", duration(loaded)),
        (
            "from the import to both kernels and a posterior, on 20 rows",
            judged(duration(posterior), posterior < LONGEST_FIRST_POSTERIOR),
        ),
        *(
            (f"`nnkernels {arguments}`", duration(command(arguments)))
            for arguments in ("--help", "compare --quick")
        ),
    ]


def command(arguments: str) -> float:
    program = "from nnkernels.cli.main import main; main()"
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-c", program, *arguments.split()]
        return seconds(lambda: subprocess.check_output(line, cwd=folder))


def feature_row(name: str) -> Row:
    """One process goes through the sizes in turn, as a researcher's would."""
    warnings.simplefilter("ignore")
    run, usual = FEATURES[name]
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: events.append(event)
    )

    def timed(n: int, hyperparameter: float) -> str:
        events.clear()
        taken = seconds(lambda: jax.block_until_ready(run(n, hyperparameter)))
        count = events.count(COMPILING)
        return duration(taken) + f" ({count})" * bool(count)

    calls = (10, 1.3), (usual, 1.3), (usual, 1.2), (usual + 7, 1.2), (10 * usual, 1.2)
    return name, f"{usual:,}", *(timed(*call) for call in calls)


def main(*names: str) -> None:
    """Time the features named, or `start-up`. The default is all."""
    wanted = chosen(names, ["start-up", *FEATURES])
    if "start-up" in wanted:
        print_table(("start-up", "time"), start_up_rows())
    if features := [name for name in wanted if name in FEATURES]:
        header = ("feature", "usual n", "first call, n = 10", "usual n", "new hyperparameter")
        rows = (isolated(feature_row, name) for name in features)
        print_table((*header, "n + 7", "10 x n"), rows)


if __name__ == "__main__":
    cyclopts.run(main)
