"""AUC of the tabular task on public data sets, dealt at random into 20 silos of sizes 1, 1/2, 1/3 and so on.

    python benchmarks/tabular.py $FEDKG_DATA/tabular/adult.csv.gz [--validation] [--methods private alone]

The file has `unit_id`, `label`, `part` (train or test) and the shared columns, whose ranges and values count
as public. Every silo's model scores the whole test part. With `--validation`, a quarter of the training
part's users take the test part's place: choose settings by that.
"""

import argparse
import time

import numpy as np
import pandas

import fedkg
from fedkg.task.tabular.personal.metrics import auc


def declared(column):
    values = sorted(set(column) - {""})
    numbers = pandas.to_numeric(pandas.Series(values), errors="coerce")
    if numbers.isna().any():
        return {"name": column.name, "kind": "text", "values": values}
    return {"name": column.name, "kind": "number", "low": float(numbers.min()), "high": float(numbers.max())}


def dealt(path, count, validation):
    """The silos' frames, the test frame and the job's settings."""
    rows = pandas.read_csv(path, dtype=str, keep_default_na=False)
    unit, training = rows["unit_id"].factorize()[0], rows.pop("part") == "train"
    held_out = np.random.default_rng(1).random(unit.max() + 1)[unit] < 0.25
    test = training & held_out if validation else ~training
    shares = 1 / np.arange(1, count + 1)
    silo = np.random.default_rng(0).choice(count, unit.max() + 1, p=shares / shares.sum())[unit]
    silos = {f"silo-{at:02}": rows[training & ~test & (silo == at)] for at in range(count)}
    shared = [declared(rows[name]) for name in rows.columns.drop(["unit_id", "label"])]
    return silos, rows[test], {"target": "label", "shared": shared}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--silos", type=int, default=20)
    parser.add_argument("--epsilon", type=float, default=4)
    parser.add_argument("--methods", nargs="+", default=["alone", "private", "fedavg", "pooled"])
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    silos, test, settings = dealt(args.data, args.silos, args.validation)
    positive = (test["label"] == "1").to_numpy()
    print("method    mean AUC  lowest  log loss  CPU seconds")
    for method in args.methods:
        start = time.process_time()
        run = fedkg.simulate("tabular", silos, method=method, epsilon=args.epsilon, settings=settings)
        seconds = time.process_time() - start
        # Under these two, all silos have the same model.
        models = list(run.models.values())[: 1 if method in ("pooled", "fedavg") else None]
        predictions = np.array([model.predict(test).prediction for model in models])
        aucs = [auc(each, positive) for each in predictions]
        loss = -np.log(np.where(positive, predictions, 1 - predictions).clip(1e-15)).mean()
        print(f"{method:8} {np.mean(aucs):9.4f} {min(aucs):7.4f} {loss:9.4f} {seconds:12.1f}")


if __name__ == "__main__":
    main()
