"""Tasks that are wrong in the ways that people write them, and tasks that only look so."""

import textwrap

import pytest

import fedkg
from fedkg.engine import task_check
from fedkg.errors import RefusedError
from fedkg.task.registry import get_task

pytestmark = pytest.mark.promises

HEADER = """
import numpy as np, torch, fedkg
from torch import nn

SEEN = []

class Net(nn.Module):
    def __init__(self, inputs, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(inputs, 4), middle, nn.Linear(4, 1)
        nn.init.zeros_(self.last.weight)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))

def tied_loss(module, batch):
    x = batch["inputs"][:, 0]
    return (module(x) + x @ module.weight.T)[:, 0].square()

def scaled(units, by):
    return fedkg.Units(units.ids, lambda n: {**units[n].rows, "numbers": units[n].rows["numbers"] / by})

def changed(task, settings, **methods):
    first, last = fedkg.TabularTask.stages(task, settings)
    return [first, type("Changed", (type(last),), methods)(**vars(last))]

class Own(fedkg.TabularTask):
    shared = {"age": fedkg.Number(0, 100)}

    def model(self, inputs):
        return nn.Linear(inputs, len(self.classes) or 1)

"""


def with_layer(layer):
    return f"def model(self, inputs): return Net(inputs, {layer})"


def with_query(loss, options=""):
    return f"""
    def stages(self, settings):
        def query(stage, context, state):
            module = type(stage).__base__.query(stage, context, state).module
            return fedkg.Gradient(module, {loss}, 1.0, {options})
        return changed(self, settings, query=query)
    """


FAULTS = {
    "BatchNorm": (with_layer("nn.BatchNorm1d(4)"), "layer middle is a BatchNorm1d.*LayerNorm"),
    "mean over the batch": (with_layer("lambda x: x - x.mean(0)"), "no mean.* over axis 0"),
    "attention over the batch": (with_layer("nn.TransformerEncoderLayer(4, 1, 4)"), "batch_first=True"),
    "torchs generator": (with_layer("lambda x: x + torch.randn_like(x)"), "batch.uniform"),
    "NumPys generator": (with_layer("lambda x: x + np.random.rand()"), "another sum the second time"),
    "branch on a value": (with_layer("lambda x: x if x.sum() > 0 else -x"), "torch.where"),
    "mean loss": ("def loss(self, output, target): return output.mean()", 'reduction="none"'),
    "broadcast loss": ("def loss(self, output, target): return output - target", "one value a row"),
    "trailing axis": (with_query("lambda m, b: m(b['inputs'][:, 0])"), "no trailing axis"),
    "tied weight": (with_query("tied_loss", "hooks=True"), "tied weight is used outside its layer"),
    "weighted by the batch": (
        with_query("lambda m, b: m(b['inputs'][:, 0])[:, 0] / len(b)", "hooks=True"),
        "depends on the rest of the batch",
    ),
    "running mean": (
        """
        shared = {"note": fedkg.Text(features=1)}
        def features(self, column, texts):
            SEEN.extend(map(len, texts))
            return [[len(text) - np.mean(SEEN)] for text in texts]
        """,
        "keep nothing",
    ),
    "vocabulary reset for each stage": (
        """
        shared = {"note": fedkg.Text(features=1)}
        def features(self, column, texts):
            SEEN[:] = [] if texts == [""] else SEEN + texts
            return [[SEEN.index(text) if text else 0] for text in texts]
        """,
        "depends on which other users are present",
    ),
    "stage with state": (
        """
        def stages(self, settings):
            return changed(self, settings, encode=lambda stage, prepared, unit, rng: None)
        """,
        "static method",
    ),
    "mutable preparation": (
        """
        def stages(self, settings):
            return changed(self, settings, prepare=lambda stage, context, state: set())
        """,
        "frozen dataclasses",
    ),
    "scaler fitted in units": (
        """
        def units(self, table, context):
            units = super().units(table, context)
            mean = np.nanmean([unit.rows["numbers"][0] for unit in units])
            return scaled(units, mean)
        """,
        "'numbers' changes when other users are removed",
    ),
    "scaler fitted in read": (
        """
        def read(self, source, options=None, *, strict=True):
            table = super().read(source, options, strict=strict)
            SEEN.append(len(table))
            return table
        def units(self, table, context):
            units, size = super().units(table, context), SEEN[-1]
            return scaled(units, size)
        """,
        "'numbers' changes when other users are removed",
    ),
    "no synthetic rows": ("write_demo_data = fedkg.Task.write_demo_data", "write_demo_data"),
    "crash": ("def model(self, inputs): return nn.Linear(inputs + 1, 1)", "RuntimeError: .*shapes"),
}
SOUND = {
    "dropout": with_layer("nn.Sequential(nn.LayerNorm(4), nn.Dropout())"),
    "pretrained BatchNorm": with_layer("nn.BatchNorm1d(4).requires_grad_(False).eval()"),
    "tied weight": with_query("tied_loss"),
    "squeeze": """
        def loss(self, output, target):
            return nn.BCEWithLogitsLoss(reduction="none")(output.squeeze(), target)
    """,
    "convolution and attention": with_layer(
        "nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1), "
        "nn.TransformerEncoderLayer(2, 1, 4, batch_first=True), nn.Flatten())"
    ),
    "hooks": with_query("lambda m, b: m(b['inputs'][:, 0])[:, 0].square()", "hooks=True"),
    "small sample": "def stages(self, settings): return changed(self, settings, sample_rate=lambda *_: 1e-4)",
    "no model of its own": "model = fedkg.TabularTask.model",
    "multiclass": "objective, classes = 'multiclass', ['a', 'b', 'c']",
}


def source_of(body):
    return HEADER + textwrap.indent(textwrap.dedent(body), "    ")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_task_that_lets_units_see_each_other_is_refused_with_advice(fault, register, command):
    body, advice = FAULTS[fault]
    with pytest.raises(RefusedError, match=advice):
        command("task", "check", register(source_of(body)))


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_task_passes(name, register, command):
    assert "ok  model: no user affects another" in command("task", "check", register(source_of(SOUND[name])))


@pytest.mark.parametrize("name", ["sales", "tabular", "poi"])
def test_the_built_in_tasks_pass(name, command):
    assert "no user affects another" in command("task", "check", name)


def test_simulate_refuses_before_it_reads_any_data_and_tries_a_task_once(register, monkeypatch, tmp_path):
    name, tried, check = register(source_of(FAULTS["mean over the batch"][0])), [], task_check.check_task
    monkeypatch.setattr(task_check, "check_task", lambda task: tried.append(task) or check(task))
    for _ in range(2):
        with pytest.raises(RefusedError, match="axis 0"):
            fedkg.simulate(name, tmp_path / "no such folder")
    assert tried == [get_task(name)]
