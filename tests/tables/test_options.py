"""Options that the tasks declare, in Python, in stored form and as flags."""

import subprocess
import sys

import pytest

from fedkg import ReadOptions
from fedkg.errors import InputError
from fedkg.task.registry import get_task
from fedkg_cli.options import as_flags


@pytest.mark.parametrize(
    "given", [{"frequncy": "daily"}, {"frequency": "hourly"}, {"calendar": 3}, {"horizon": 7}]
)
def test_an_unknown_option_or_value_is_an_error(given):
    with pytest.raises(InputError, match=next(iter(given))):
        ReadOptions.parse(given)


def test_stored_options_may_list_every_tasks_options_as_null(save):
    file = save("series_id,date,sales\na,2024-01-13,1\n")
    stored = get_task("sales").read(file).options.model_dump() | {"preset": None, "calendar": None}
    assert len(get_task("sales").read(file, ReadOptions.parse(stored), strict=False)) == 1


def test_task_options_become_flags_again(tmp_path):
    options = ReadOptions(preset="m5", calendar=tmp_path, frequency=None)
    assert as_flags(options) == ["--preset=m5", f"--calendar={tmp_path}"]


@pytest.mark.parametrize(
    ("command", "flags"),
    [("data check", ["--frequency", "foursquare|snap|m5"]), ("admin submit", ["--horizon", "--known-ahead"])],
)
def test_commands_offer_the_tasks_flags(command, flags):
    said = subprocess.check_output([sys.executable, "-m", "fedkg_cli", *command.split(), "--help"], text=True)
    assert all(flag in said for flag in flags)
