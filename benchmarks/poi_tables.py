"""The tables of `poi.py`."""

import numpy as np
from timing import print_table

METHODS = ("alone", "private", "pooled")
EPSILONS = (1, 2, 4, 8)
MEASURES = {
    "Acc@1": ("all", "acc1"),
    "Acc@10": ("all", "acc10"),
    "NDCG@10": ("all", "ndcg10"),
    "revisits, Acc@1": ("revisits", "acc1"),
    "new places, Acc@10": ("new", "acc10"),
}
_USUAL = {"method": "private", "epsilon": 4, "case": "silos"}


class Results:
    def __init__(self, results):
        self._results = results

    def where(self, **wanted):
        return [each for each in self._results if (_USUAL | wanted).items() <= each.items()]

    def values(self, measure, **wanted):
        part, name = MEASURES[measure]
        return np.array([each[part][name] for each in self.where(**wanted)])

    def mean(self, measure, **wanted):
        values = self.values(measure, **wanted)
        return values.mean() if len(values) else np.nan

    def cell(self, measure, **wanted):
        """The mean, with the standard deviation over seeds where there are several."""
        values = self.values(measure, **wanted)
        if not len(values):
            return "not run"
        return f"{values.mean():.4f}" + (f" ± {values.std(ddof=1):.4f}" if len(values) > 1 else "")


def by_method(results, names):
    rows = [
        [name, method, len(results.where(data=name, method=method))]
        + [results.cell(measure, data=name, method=method) for measure in MEASURES]
        for name in names
        for method in METHODS
    ]
    print_table(["data", "method", "runs", *MEASURES], rows)


def gains(results, names):
    rows = []
    for name in names:
        alone, private, pooled = (results.mean("NDCG@10", data=name, method=method) for method in METHODS)
        silos = [
            np.mean([list(each["by_silo"].values()) for each in results.where(data=name, method=method)], 0)
            for method in ("private", "alone")
        ]
        new = [results.mean("new places, Acc@10", data=name, method=m) for m in ("private", "alone")]
        dated = (results.cell("NDCG@10", data=name, method=m, case="one-date") for m in ("private", "alone"))
        closed = f"{(private - alone) / (pooled - alone):.0%}"
        rows.append([name, closed, np.min(silos[0] / silos[1]), new[0] / new[1], " / ".join(dated)])
    titles = ["gap closed", "worst silo / alone", "new places / alone", "one date: private / alone"]
    print_table(["data", *titles], rows)


def newcomers(results, names):
    rows = []
    for label, wanted in [*((name, {"data": name}) for name in names), ("together", {})]:
        alone, private = (results.where(case="newcomers", method=m, **wanted) for m in ("alone", "private"))
        if private:
            new = [_weighted(each, "new", "acc10") for each in (alone, private)]
            ndcg = [_weighted(each, "all", "ndcg10") for each in (alone, private)]
            requests = (sum(each[part]["requests"] for each in private) for part in ("all", "new"))
            rows.append([label, *requests, *new, f"{new[1] / new[0]:.2f}", *ndcg])
    titles = ["new Acc@10, alone", "joined", "ratio", "NDCG@10, alone", "joined"]
    print_table(["newcomers", "requests", "to new places", *titles], rows)


def _weighted(runs, part, name):
    return np.average([each[part][name] for each in runs], weights=[each[part]["requests"] for each in runs])


def by_epsilon(results, names):
    rows = [
        [name, measure, *(results.cell(measure, data=name, epsilon=epsilon) for epsilon in EPSILONS)]
        for name in names
        for measure in ("Acc@1", "NDCG@10")
    ]
    print_table(["data", "", *(f"epsilon {epsilon}" for epsilon in EPSILONS)], rows)


def own_ids(results, names):
    rows = [
        [name, *(results.cell("Acc@1", data=name, case=case) for case in ("silos", "own-ids"))]
        for name in names
        if results.where(data=name, case="own-ids")
    ]
    print_table(["Acc@1", "the catalogue's ids", "each silo's own ids"], rows)


def report(results, names):
    for table in (by_method, gains, newcomers, by_epsilon, own_ids):
        table(results, names)
