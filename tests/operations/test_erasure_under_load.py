"""Fifty clients ask a server while a hundred users are forgotten and the model is refreshed ten times."""

import json
import threading
import time
from collections import Counter

import numpy as np
import pytest

from federations import wait_for
from fedkg_silo import personal
from lone_silo import Operator, Server, add_rows, after_a_job

pytestmark = pytest.mark.operations

CLIENTS, ERASURES, REFRESHES = 50, 100, 10
PAUSE_S = 1.5


def test_erasures_and_refreshes_fail_no_request_and_no_answer_has_a_forgotten_users_rows(tmp_path):
    hub = after_a_job(tmp_path)
    # Each of these users has a place of their own, which shows in any answer that draws on their rows.
    users = [f"shy-{number}" for number in range(ERASURES)]
    for user in users:
        add_rows(hub, user, f"home-of-{user}", count=4)
    personal.catch_up(hub.home, "poi")
    forgotten, answers, seconds, stop = [], [], [], threading.Event()

    def client(rng):
        while not stop.wait(rng.uniform(0, 2 * PAUSE_S)):
            user, returned, began = rng.choice([*users, "silo-user-0"]), len(forgotten), time.monotonic()
            try:
                status, text, version = server.call("/recommend", {"user_id": user, "k": 200})
            except Exception as error:
                status, text, version = repr(error), "", None
            answers.append((user, set(forgotten[:returned]), status, text, version))
            seconds.append(time.monotonic() - began)

    with Operator(tmp_path) as operator:
        server = Server(operator)
        clients = [threading.Thread(target=client, args=[np.random.default_rng(n)]) for n in range(CLIENTS)]
        for each in clients:
            each.start()
        try:
            for number, user in enumerate(users, 1):
                assert operator.command("forget", user)[0] == 0
                forgotten.append(user)
                if number % (ERASURES // REFRESHES) == 5:
                    add_rows(hub, f"newcomer-{number}", "place-1")
                    assert operator.command("refresh")[0] == 0
            # The last five erasures are left to the server.
            wait_for(lambda: not hub.versions.know_forgotten_units())
            wait_for(lambda: server.version() == hub.versions.dataset.version)
        finally:
            stop.set()
            for each in clients:
                each.join()

    assert {status for _, _, status, _, _ in answers} == {200}
    seen = Counter()
    for user, gone, _, text, _ in answers:
        answer = json.loads(text)
        homes = {place["poi_id"].removeprefix("home-of-") for place in answer["places"]} & set(users)
        assert not homes & gone and not (user in gone and answer["history_rows"])
        seen.update(
            {"asked for a forgotten user": user in gone, "showed another's place": bool(homes - {user})}
        )
    assert min(seen.values()) > CLIENTS
    assert len(list(hub.versions.in_use().parent.iterdir())) == 1
    versions, (median, p99) = {version for *_, version in answers}, np.quantile(seconds, [0.5, 0.99])
    print(f"{len(answers)} requests, {len(versions)} versions, {dict(seen)}, {median=:.3f} s, {p99=:.3f} s")
