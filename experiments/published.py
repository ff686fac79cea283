"""Which of an experiment's results stand beside which published values, for the gallery."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

type Rows = Iterable[tuple[str, float, float]]  # what it is, ours and theirs


def bayes_opt(ours: Any, theirs: Any) -> Rows:
    for name, least in theirs.items():
        found = [min(run["expected improvement"]) for run in ours[name]]
        yield f"{name}: least value, median of runs", float(np.median(found)), least


def cntk(ours: Any, theirs: Any) -> Rows:
    for part, along in (("flattened", "depth"), ("pooled", "n")):
        for row in ours[part]:
            paper = theirs[part][str(row[along])]
            yield f"accuracy, {part}, {along} = {row[along]}", row["accuracy"], paper


def convnet_gp(ours: Any, theirs: Any) -> Rows:
    what = f"accuracy, from {ours[-1]['n']:,} images against {theirs['n']:,}"
    yield what, ours[-1]["accuracy"], theirs["accuracy"]


def deep_kernel(ours: Any, theirs: Any) -> Rows:
    return (
        (f"RMSE on {name}", ours["rmse"][name][0], own[0]) for name, own in theirs["rmse"].items()
    )


def edge_of_chaos(ours: Any, theirs: Any) -> Rows:
    names = (f"critical σw² at σb² = {b_var}" for b_var in theirs["b_var"])
    return zip(names, ours["critical_w_var"], theirs["critical_w_var"], strict=True)


def gp_basics(ours: Any, theirs: Any) -> Rows:
    names = (f"log evidence at length-scale {scale}" for scale in theirs["lengthscales"])
    return zip(names, ours["log_evidence"], theirs["log_evidence"], strict=True)


def graphs(ours: Any, theirs: Any) -> Rows:
    yield "accuracy on Cora", ours["cora"]["test"], theirs["cora"]["test"]
    mutag = float(np.mean(ours["mutag"]["chosen_on_test_folds"]))
    yield "accuracy on MUTAG, by the paper's protocol", mutag, theirs["mutag"]["accuracy"]


def lazy_training(ours: Any, theirs: Any) -> Rows:
    for activation, own in ours.items():
        for name, slope in theirs.items():
            yield f"{activation}, {name}: slope against width", own[name]["rate"][0], slope


def lee2018(ours: Any, theirs: Any) -> Rows:
    for row, paper in zip(ours, theirs, strict=True):
        what = f"accuracy, {row['activation']}, {row['data']}, n = {row['n']:,}"
        yield what, row["accuracy"], paper["accuracy"]


def neal_limit(ours: Any, theirs: Any) -> Rows:
    return ((f"the limit's {name}", ours["limit"][name], value) for name, value in theirs.items())


def neural_processes(ours: Any, theirs: Any) -> Rows:
    for name, value in theirs.items():
        yield f"log-likelihood, {name}", ours["models"][name]["log_density"][0], value


def uci(ours: Any, theirs: Any) -> Rows:
    for data, methods in theirs.items():
        for name, (rmse, _) in methods.items():
            yield f"RMSE on {data}, {name}", ours[data][name]["rmse"][0], rmse


def width_sweep(ours: Any, theirs: Any) -> Rows:
    for net, kernels in ours.items():
        for name, own in kernels.items():
            yield f"{net}, {name}: slope against width", own["rate"][0], theirs["slope"]


BESIDE: dict[str, Callable[[Any, Any], Rows]] = {
    rows.__name__: rows
    for rows in (
        *(bayes_opt, cntk, convnet_gp, deep_kernel, edge_of_chaos, gp_basics, graphs),
        *(lazy_training, lee2018, neal_limit, neural_processes, uci, width_sweep),
    )
}
