"""Releases and models of many pieces, among real processes. Only the size of a piece is not the default."""

import re

import faults
from federations import QUICK, Federation
from fedkg_cli.federation import COORDINATOR
from monitoring.web import fetch


def test_pieces_that_are_lost_repeated_or_out_of_order_still_add_up(tmp_path):
    with Federation(tmp_path) as federation:
        federation.faults = {COORDINATOR: faults.small_pieces, "a": faults.small_pieces}
        federation.faults |= {"b": faults.deliver_twice_and_backwards, "c": faults.deliver_some}
        federation.set_up("abc")
        job = federation.finish(federation.submit("--rounds=1", "--set=steps=2", *QUICK))
        text = fetch(federation.metrics[COORDINATOR], "/metrics")
        calls = dict(re.findall(r'fedkg_rpcs_total\{code="(\w+)",method="Deliver"\} (\S+)', text))
        assert job.steps_lost == 0 and calls.keys() == {"ok", "invalid_argument"}
