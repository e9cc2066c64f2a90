"""`simulate` on several threads."""

import threading

import numpy as np
import pytest
import torch

import fedkg
from fedkg.task.data_folder import silo_files
from fedkg.task.parallel import parallel_map
from fedkg.task.registry import get_task


@pytest.fixture
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_silos_run_at_once_on_one_thread_each_and_a_failure_is_raised(two_cores):
    both = threading.Barrier(2, timeout=60)

    def work(number):
        both.wait()
        return number, torch.get_num_threads()

    with pytest.raises(ZeroDivisionError), parallel_map(4) as for_each:
        assert list(for_each(work, range(4))) == [(n, 1) for n in range(4)]
        list(for_each(lambda number: 1 / number, [1, 0, 2]))
    assert torch.get_num_threads() == 2


def test_threads_change_no_model(two_cores, tmp_path):
    settings = get_task("tabular").write_demo_data(tmp_path) | {"rounds": 1}
    silos, predictions = dict(list(silo_files(tmp_path).items())[1:]), []
    for cores in 2, 1:
        torch.set_num_threads(cores)
        run = fedkg.simulate("tabular", silos, method="published", settings=settings)
        predictions.append([run.models[name].predict(file).prediction for name, file in silos.items()])
    assert all(map(np.array_equal, *predictions))
