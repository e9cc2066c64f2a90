"""A tape gives what its function would, or refuses to be made."""

import pytest
import torch

from fedkg.privacy import tape
from fedkg.privacy.tape import CannotReplayError, PackedMatrices, Recording, Tape

pytestmark = pytest.mark.promises

MATRIX = torch.arange(36.0).sin().view(6, 6)


def taped(function):
    recording, made_up = Recording(), torch.ones(4, 6)
    recording.input(made_up)
    with recording:
        output = function(made_up)
    return Tape(recording, [output], PackedMatrices())


def writes_into_a_constant(x):
    total = torch.zeros(4, 6)
    before = total + 1
    total[1:3] += x[:2]
    return total * before


def writes_through_a_view(x):
    y = x * 2
    y.T[2].zero_()
    y.t_().unsqueeze_(0)
    x.relu_()
    return y[0, :4, :] + x[:, :4]


FUNCTIONS = [
    lambda x: x,
    lambda x: MATRIX * 2,
    lambda x: (x @ (MATRIX + 1).T).tanh()[1:, ::2] @ MATRIX[:3],
    lambda x: x.T[1:5] @ MATRIX[:4] + x @ MATRIX,
    lambda x: torch.cat([*x.split(2), MATRIX]).sort(1).values.expand(2, -1, -1).sum(0),
    lambda x: MATRIX[x.argmax(1)] + torch.ones_like(x).cumsum(0),
    lambda x: torch.zeros_like(x).copy_(x).index_fill_(1, torch.tensor([1]), 3),
    writes_into_a_constant,
    writes_through_a_view,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_tape_gives_what_its_function_does_time_after_time(function, monkeypatch):
    monkeypatch.setattr(tape, "_MIN_PACKED", 0)
    replay = taped(function)
    for x in torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(replay([x.clone()])[0], function(x.clone()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.view(torch.int32) + 1,
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x, kept=torch.zeros(4, 6): kept.add_(x),  # noqa: B008
        lambda x: torch.fft.fft(x).real,
    ],
)
def test_what_a_list_of_kernels_would_miss_is_not_taped(function):
    with pytest.raises(CannotReplayError):
        taped(function)
