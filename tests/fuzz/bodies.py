"""HTTP requests into `silo serve`. Each gets a sound answer or a 4xx, and never a server error."""

import asyncio
import json

import fedkg
from fedkg.service.metrics import new_registry
from fedkg.serving.app import build_app
from fedkg.serving.latency import Latency
from fedkg.serving.source import FixedModel
from fedkg.task.registry import get_task
from fuzz.cases import as_bytes, building, edit
from fuzz.samples import POI_REQUEST, sales_request, sales_rows, unpack_stored_formats

TOKEN = "a-token-of-some-length"


class Target:
    def __init__(self, folder):
        stored = unpack_stored_formats(folder / "stored")
        (folder / "sales.csv").write_text(sales_rows())
        tables = {"poi": stored / "poi-data/silos/a.csv", "sales": folder / "sales.csv"}
        self.apps = {}
        for name in "poi-private", "poi-published", "sales-private":
            task, model = get_task(name.split("-")[0]), fedkg.load(stored / name)
            source = FixedModel(task, model, task.read(tables[task.name]))
            self.apps[name] = task, build_app(task, source, TOKEN.encode(), new_registry(), Latency())
        self.sales_request = sales_request(model)

    def seeds(self):
        here = {"latitude": 48.02, "longitude": 11.02}
        history = [
            {"poi_id": "place-1", "timestamp": "2025-01-01T10:00:00Z"},
            {"poi_id": "elsewhere", "timestamp": 1735800000, **here},
        ]
        places = [
            POI_REQUEST,
            edit(POI_REQUEST),
            POI_REQUEST | {"history": history, "radius_km": 2.0, "new_only": True},
            POI_REQUEST | {"history": history, "categories": ["kind-1"], **here},
        ]
        sales = [self.sales_request, edit(self.sales_request), self.sales_request | {"history": None}]
        seeds = [
            {"model": name, "body": body}
            for name in self.apps
            for body in (sales if "sales" in name else places)
        ]
        headers = {
            "host": "[::1]:8080",
            "authorization": f"bearer {TOKEN}",
            "content-type": "application/json",
        }
        return seeds + [{"model": name, "body": {}, "headers": headers} for name in self.apps]

    def check(self, case):
        with building():
            (task, app), body = self.apps[case["model"]], as_bytes(case["body"], {})
            headers = {"host": "localhost", "authorization": f"Bearer {TOKEN}"}
            headers |= {"content-type": "application/json", **case.get("headers", {})}
            headers["content-length"] = str(len(body))
            pairs = [(name.encode(), as_bytes(value, {})) for name, value in headers.items()]
        scope = {"type": "http", "method": "POST", "path": task.endpoint().route, "query_string": b""}
        sent = []

        async def receive():
            return {"type": "http.request", "body": body}

        async def send(message):
            sent.append(message)

        asyncio.run(app(scope | {"headers": pairs}, receive, send))
        status, answer = sent[0]["status"], json.loads(sent[1]["body"])
        if status == 200:
            task.endpoint().response.model_validate(answer)
        else:
            assert 400 <= status < 500 and isinstance(answer["detail"], str)
