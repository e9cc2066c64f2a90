"""The package that `fedkg task new` writes."""

import re
from pathlib import Path

from fedkg.errors import InputError
from fedkg.service.names import checked_name
from fedkg.task.installed import task_names

_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{project}"
version = "0.1.0"
dependencies = ["fedkg"]

[project.entry-points."fedkg.tasks"]
"{name}" = "{package}:{title}"
"""

_TASK = '''\
"""The task {name}. After each change, run `fedkg task check {name}`."""

from torch import Tensor, nn
from torch.nn import functional

import fedkg


class {title}(fedkg.TabularTask):
    # Raise it when models that were trained earlier would no longer work with this code.
    version = 1

    # The column to predict, and "binary", "multiclass" (with `classes`) or "regression".
    target = "label"
    objective = "binary"

    # The columns that all silos have. Ranges and values are public: do not take them from the data.
    shared = {{
        "age": fedkg.Number(0, 120),
        "plan": fedkg.Text(values=["basic", "pro"]),
        "district": fedkg.Text(buckets=16),
    }}

    def model(self, inputs: int) -> nn.Module:
        """From [rows, inputs] to [rows, 1]. Every trainable weight gets noise, so keep it small."""
        return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """One value a row."""
        return functional.binary_cross_entropy_with_logits(output[:, 0], target, reduction="none")
'''


def write_package(name: str, folder: Path) -> Path:
    """Returns the file that holds the task. The prefix keeps a task named `json` from hiding a module."""
    if checked_name(name) in task_names():
        raise InputError(f"a task named {name} is already installed; choose another name")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; choose another with --out")
    words = re.findall(r"[^\W_]+", name.lower())
    title = "".join(map(str.capitalize, words))
    names = {
        "name": name,
        "project": "-".join(["fedkg-task", *words]),
        "package": "_".join(["fedkg_task", *words]),
        "title": f"{title}Task" if title[0].isalpha() else f"Task{title}",
    }
    source = Path(names["package"], "__init__.py")
    for path, text in {Path("pyproject.toml"): _PROJECT, source: _TASK}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text.format(**names), encoding="utf-8")
    return folder / source
