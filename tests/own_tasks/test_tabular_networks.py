"""A `TabularTask` with its own network and features, on its synthetic data, where users have several rows."""

import numpy as np
import pytest

import fedkg
from fedkg.errors import InputError
from fedkg.task.registry import get_task
from fedkg.task.trial import Joined

SOURCE = """
import fedkg
import numpy as np
from torch import nn

class Base(fedkg.TabularTask):
    shared = {"age": fedkg.Number(0, 100), "note": fedkg.Text(features=3)}

    def model(self, inputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, len(self.classes) or 1))

    def features(self, column, texts):
        return np.array([[text.count(word) for word in ("good", "late", "broken")] for text in texts])

class Own(Base):
    """


@pytest.fixture
def simulate(register, tmp_path):
    def run(method, members):
        name = register(f"{SOURCE}{members}\n")
        get_task(name).write_demo_data(tmp_path / "data")
        return fedkg.simulate(name, tmp_path / "data", tmp_path, method=method, settings={"rounds": 3})

    return run


@pytest.mark.parametrize(
    ("method", "members"),
    [
        ("published", "objective, target_range = 'regression', (0, 1000)"),
        ("fedavg", "objective, classes = 'multiclass', ['a', 'b', 'c']"),
    ],
)
def test_it_learns_each_objective_and_is_saved_whole(simulate, tmp_path, method, members):
    run, rows = simulate(method, members), tmp_path / "data/silos/west.csv"
    assert run.scores["north"]["shared"] < 0.9 * run.scores["north"]["constant"]
    loaded = fedkg.load(tmp_path / "models/west")
    assert loaded.predict(rows).to_csv() == run.models["west"].predict(rows).to_csv()
    run.report(tmp_path / "report.html")
    assert ">note<" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ("def model(self, inputs): return nn.Linear(inputs, 2)", r"binary needs \[3, 1\]"),
        ("def loss(self, output, target): return output.mean()", "one value a row"),
        ("def features(self, column, texts): return np.zeros((len(texts), 4))", r"not \(1, 3\)"),
    ],
)
def test_a_wrong_shape_is_named(simulate, members, cause):
    with pytest.raises(InputError, match=cause):
        simulate("published", members)


def test_the_gain_is_measured_on_units_that_the_network_never_reads(simulate):
    run = simulate("published", "pass")
    task, table = get_task(run.task), run.tables["north"]
    [stage] = (each for each in task.stages(run.context.settings) if each.name == "model")
    state, units = run.models["north"].state, task.units(table, run.context)
    encoder, rng = stage.prepare(run.context, state), np.random.default_rng(0)
    unread = {
        unit.id for unit in map(units.__getitem__, range(len(units))) if not stage.encode(encoder, unit, rng)
    }
    [outcomes] = task.trial(table, Joined(run.context, state, run.models["north"])).parts
    assert set(table.unit.texts()[np.isin(table.unit.codes, outcomes.unit)]) == unread
    assert 0.08 < len(unread) / len(units) < 0.17
