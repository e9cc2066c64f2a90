"""`fedkg serve`, and the agreement of every response with the OpenAPI description."""

import asyncio
import http.client
import json
import os
import signal
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn
from jsonschema import Draft202012Validator

import faults
from federations import wait_for
from fedkg.errors import InputError
from fedkg.service.metrics import new_registry
from fedkg.serving.app import build_app
from fedkg.serving.batching import Batcher
from fedkg.serving.latency import Latency
from fedkg.serving.source import FixedModel, Loaded, Unavailable
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg_silo import erasure, personal
from lone_silo import Operator, Server, after_a_job, model_server, request_to, sample

TOKEN = "a-token-of-some-length"
TASKS = ["poi", "sales", "tabular", "statistics"]


class Client:
    """Checks each response's status, headers and body against the server's own description."""

    def __init__(self, address, token):
        self.address, self.token, self.seen = address, token, set()
        self.description = json.loads(self.raw("GET", "/openapi.json")[1])

    def raw(self, method, path, body=None, **headers):
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self.token}"} | headers)
            return (response := connection.getresponse()), response.read()

    def __call__(self, path, body=None, **headers):
        [(method, operation)] = self.description["paths"][path].items()
        text = body if isinstance(body, str | bytes | None) else json.dumps(body)
        response, text = self.raw(method.upper(), path, text, **headers)
        described = operation["responses"][str(response.status)]
        schema = described["content"][kind := response.headers.get_content_type()]["schema"]
        answer = json.loads(text) if kind == "application/json" else text.decode()
        self.validate(answer, schema)
        for name, header in described.get("headers", {}).items():
            self.validate(int(response.headers[name]), header["schema"])
        self.seen.add(str(response.status))
        return response.status, answer

    def validate(self, value, schema):
        Draft202012Validator.check_schema(schema)
        Draft202012Validator(schema | {"components": self.description["components"]}).validate(value)

    def example(self, path):
        content = self.description["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        self.validate(content["example"], content["schema"])
        return content["example"]


@contextmanager
def serving(task, source):
    app = build_app(get_task(task), source, TOKEN.encode(), new_registry(), Latency())
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, log_config=None))
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_for(lambda: server.started)
        yield Client(f"127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}", TOKEN)
    finally:
        server.should_exit = True
        thread.join()


def raising(error):
    def get():
        raise error

    return get


@pytest.mark.parametrize("task", TASKS)
def test_every_described_response_occurs_and_none_other(jobs, task):
    source = SimpleNamespace(get=FixedModel(get_task(task), jobs(task)[0].models["north"], None).get)
    route = get_task(task).endpoint().route
    with serving(task, source) as call:
        status, single = call(route, example := call.example(route))
        assert status == 200
        # Matrix products in float32 round by the size of the batch.
        single = json.loads(json.dumps(single), parse_float=lambda text: pytest.approx(float(text), rel=1e-5))
        assert call(f"{route}/batch", call.example(f"{route}/batch")) == (200, {"responses": [single] * 2})
        assert call("/health", Authorization="") == (200, {"version": 1}) and call("/metrics")[0] == 200
        assert call("/metrics", Authorization="")[0] == 401
        bodies = {route: example, f"{route}/batch": {"requests": [example]}}
        for path, body in bodies.items():
            for bad in (
                "",
                "{",
                "[]",
                b"\xff",
                '{"\\ud800": NaN}',
                "[" * 9999,
                {"nonsense": 1},
                {"requests": []},
            ):
                assert call(path, bad)[0] == 422
            assert call(path, body, Authorization="Bearer wrong")[0] == 401
            assert call(path, "", **{"Transfer-Encoding": "chunked"})[0] == 411
            assert call(path, "{}", **{"Content-Length": str(1 << 30)})[0] == 413
        for error, status in (Unavailable("not yet"), 503), (RuntimeError("a secret"), 500):
            source.get = raising(error)
            for path, body in (bodies | {"/health": None}).items():
                assert call(path, body)[0] == status and "secret" not in call(path, body)[1]["detail"]
        assert call.seen == set(call.description["paths"][route]["post"]["responses"])
        for path, status in ("/nowhere", 404), (f"{route}/", 404), (route, 405):
            response, text = call.raw("GET", path)
            assert response.status == status
            call.validate(json.loads(text), {"$ref": "#/components/schemas/Error"})


def test_a_planners_requests_match_the_description_and_the_python_interface(jobs):
    run, plan = jobs("sales")[0], {"horizon": 3, "quantiles": [0.95], "total": True, "by": "all"}
    model, table = run.models["north"], run.tables["north"]
    with serving("sales", FixedModel(get_task("sales"), model, table)) as call:
        [total] = call("/forecast", plan)[1]["forecasts"]
        scores = call("/forecast", {"backtest": True, "horizon": 3, "origins": 2})[1]["backtest"]
    expected = model.forecast_tables(table, model.following_rows(table, plan.pop("horizon")), **plan)
    assert [total["forecast"], total["quantiles"]["0.95"]] == [*expected.forecast, *expected.quantiles[0.95]]
    assert [row["wape"] for row in scores] == model.backtest_table(table, 3, 2).wape.round(4).tolist()


def test_a_batch_keeps_its_order_names_its_bad_request_and_has_a_limit(jobs):
    run = jobs("poi")[0]
    requests = [
        {"user_id": f"north-user-{n}", "timestamp": "2025-03-01T09:00:00Z", "k": 1 + n} for n in range(5)
    ]
    with serving("poi", FixedModel(get_task("poi"), run.models["north"], run.tables["north"])) as call:
        together = call("/recommend/batch", {"requests": requests})[1]["responses"]
        apart = [call("/recommend", each)[1] for each in requests]
        assert [[place["poi_id"] for place in each["places"]] for each in together] == [
            [place["poi_id"] for place in each["places"]] for each in apart
        ]
        status, answer = call("/recommend/batch", {"requests": [{}, {"categories": ["zoo"]}]})
        assert status == 422 and answer["detail"].startswith("requests.1: no place has the category")
        assert "at most 1000" in call("/recommend/batch", {"requests": [{}] * 1001})[1]["detail"]


def test_a_wrong_cell_is_named_once_with_all_that_it_could_be(jobs):
    with serving(
        "tabular", FixedModel(get_task("tabular"), jobs("tabular")[0].models["north"], None)
    ) as call:
        detail = call("/predict", {"rows": [{"float": [1]}]})[1]["detail"]
    assert (
        detail == "body.rows.0.float: Input should be a valid number, or a valid boolean, or a valid string"
    )


def test_a_request_that_needs_missing_histories_is_told_why(jobs):
    model = jobs("poi")[0].models["north"]
    source = SimpleNamespace(get=FixedModel(get_task("poi"), model, None).get)
    with serving("poi", source) as call:
        status, answer = call("/recommend", {"user_id": "north-user-0"})
        assert status == 422 and "--history" in answer["detail"]
        source.get = lambda: Loaded(3, model, None, Unavailable("the file was rejected"))
        assert call("/recommend", {"user_id": "north-user-0"})[0] == call("/health")[0] == 503


def test_a_history_file_is_read_as_the_model_reads_it(jobs, tmp_path):
    model, rows = jobs("sales")[0].models["north"], ["series_id,date,sales,promo"]
    rows += [f"new,2025-03-{day:02},{day % 5 + 1},0" for day in range(1, 29, 7)]
    (file := tmp_path / "weeks.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="the model is for daily sales"):
        FixedModel.opened(get_task("sales"), model, file, ReadOptions())
    options = ReadOptions.parse({"frequency": "daily", "missing": "unknown"})
    with serving("sales", FixedModel.opened(get_task("sales"), model, file, options)) as call:
        served = [
            row["forecast"] for row in call("/forecast", {"series_id": "new", "horizon": 3})[1]["forecasts"]
        ]
    assert served == pytest.approx(model.forecast(file, horizon=3, options=options).forecast)


def test_a_forecast_counts_only_the_history_that_it_reads_and_refuses_far_dates(jobs):
    def rows(*days, **more):
        return [{"date": day, "columns": {"promo": 0}, **more} for day in days]

    past = "2025-03-03", "2025-03-04"
    with serving("sales", FixedModel(get_task("sales"), jobs("sales")[0].models["north"], None)) as call:

        def ask(*days):
            return call(
                "/forecast", {"series_id": "new", "history": rows(*past, sales=5), "future": rows(*days)}
            )

        assert [ask(day)[1]["history_rows"] for day in (*past, "2025-03-05")] == [0, 1, 2]
        assert ask(*past, "2025-03-05") == ask("2025-03-05")
        assert ask("9999-12-31")[0] == ask("0001-01-01")[0] == 422


def test_a_caller_who_never_finishes_a_request_does_not_keep_the_server_from_stopping(jobs, tmp_path):
    with Operator(tmp_path) as operator:
        operator.faults[""] = faults.drain_at_once
        address, token = model_server(operator, jobs("statistics")[1] / "models/north")
        with closing(http.client.HTTPConnection(address)) as stalled:
            stalled.request(
                "POST", "/statistics", "{", {"Authorization": f"Bearer {token}", "Content-Length": "9"}
            )
            assert request_to(address, "/health")[0] == 200
            operator.services["serve"].terminate()
            assert operator.services["serve"].wait(60) == 0


def workers_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


@contextmanager
def paused(pid):
    """So that the other worker must answer."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_each_worker_answers_and_the_metrics_count_them_all(jobs, tmp_path):
    folder = jobs("poi")[1]
    with Operator(tmp_path) as operator:
        options = "--history", folder / "data/silos/north.csv", "--workers", 2
        call = Client(*model_server(operator, folder / "models/north", *options))
        first = operator.services["serve"]
        [second] = workers_of(first)
        for count, other in enumerate([first.pid, second], 1):
            with paused(other):
                assert call("/recommend", {"user_id": "north-user-0"})[1]["history_rows"] == 14
                assert sample(call("/metrics")[1], "fedkg_serve_request_duration_seconds_count") == count
        first.terminate()
        assert first.wait() == 0 and has_ended(second)
        assert [json.loads(line)["event"] for line in operator.log("").read_text().splitlines()] == [
            "listening"
        ]


@pytest.mark.parametrize("killed", ["first", "second"])
def test_workers_end_together(jobs, tmp_path, killed):
    with Operator(tmp_path) as operator:
        address, _ = model_server(operator, jobs("statistics")[1] / "models/north", "--workers", 2)
        first = operator.services["serve"]
        [second] = workers_of(first)
        os.kill(first.pid if killed == "first" else second, signal.SIGKILL)
        assert first.wait() != 0 and wait_for(lambda: has_ended(second))
        assert wait_for(lambda: request_to(address, "/health")[0] is None)
        assert killed == "first" or "a worker ended with code -9" in operator.log("").read_text()


def test_a_folder_without_a_model_is_refused_by_name(tmp_path):
    with Operator(tmp_path) as operator:
        assert operator.launch("", ["serve", tmp_path]).wait() == 2
        assert "is not a model's folder" in operator.log("").read_text()


def test_concurrent_requests_go_together_and_a_bad_one_fails_alone():
    sizes = []

    def work(numbers):
        sizes.append(len(numbers))
        return [1 / number for number in numbers]

    async def ask(numbers):
        return await asyncio.gather(*map(batcher.submit, numbers), return_exceptions=True)

    batcher = Batcher(work)
    assert asyncio.run(ask(range(1, 71))) == [1 / number for number in range(1, 71)] and sizes == [64, 6]
    one, failure, half = asyncio.run(ask([1, 0, 2]))
    assert (one, half) == (1, 0.5) and isinstance(failure, ZeroDivisionError)
    sizes.clear()
    assert asyncio.run(ask(range(64)))[1:] == [1 / number for number in range(1, 64)] and len(sizes) == 13


def test_a_silos_workers_each_load_its_model_and_leave_a_forgotten_user_out(tmp_path):
    hub = after_a_job(tmp_path)
    personal.catch_up(hub.home, "poi")
    with Operator(tmp_path) as operator:
        server = Server(operator, "--workers", 2)

        def history_rows():
            return {server.answer("/recommend", user_id="silo-user-0")["history_rows"] for _ in range(20)}

        wait_for(lambda: operator.log("").read_text().count('"event": "serving",') == 2)
        assert history_rows() == {14}
        with erasure.taking_up_refits(hub.home):  # As an agent would, so that the server starts no refit.
            erasure.forget(hub.home, None, ["silo-user-0"])
            assert history_rows() == {0}
            server.process.kill()
