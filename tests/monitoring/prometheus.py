"""A real Prometheus, with the committed configuration and rules, and the queries of the committed panels."""

import json
import math
import re
from urllib.parse import urlencode

from monitoring.rig import DEPLOY, moved, program
from monitoring.web import fetch


class Prometheus:
    def __init__(self, rig, moves, more_jobs=""):
        self._rig = rig
        self.address, folder = rig.free_address(), rig.folder / "prometheus"
        folder.mkdir(exist_ok=True)
        rule_files = {file.name: file for file in DEPLOY.glob("prometheus/*.rules.yml")}
        # Oftener than in use, since the tests' jobs are short.
        moves = moves | rule_files | {"interval: 5s": "interval: 2s"}
        configuration = moved((DEPLOY / "prometheus/prometheus.yml").read_text(), moves) + more_jobs
        assert set(re.findall(r"([\w.-]+):\d{4,5}\b", configuration)) == {"127.0.0.1"}
        (folder / "prometheus.yml").write_text(configuration)
        words = [
            program("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={self.address}",
        ]
        rig.execute("prometheus", words, {}, moves)
        rig.until(lambda: fetch(self.address, "/-/ready"), "Prometheus")

    def ask(self, path, **parameters):
        answer = fetch(self.address, f"/api/v1/{path}?{urlencode(parameters)}")
        assert answer, f"Prometheus refused {parameters}"
        return json.loads(answer)["data"]

    def until(self, expression):
        self._rig.until(lambda: self.ask("query", query=expression)["result"], expression)

    def answer(self, query, start, end, silo):
        """What Grafana would draw for one query of a panel: each legend's finite points."""
        expression = moved(query["expr"], {"$__rate_interval": "10s", "$silo": silo})
        if query["instant"]:
            found = self.ask("query", query=expression, time=end)
        else:
            found = self.ask("query_range", query=expression, start=start, end=end, step=2)
        drawn = {}
        for series in found["result"]:
            legend = query["legendFormat"].replace("{{", "{").replace("}}", "}").format(**series["metric"])
            points = [(time, float(value)) for time, value in series.get("values") or [series["value"]]]
            if finite := [point for point in points if math.isfinite(point[1])]:
                drawn[legend] = finite
        return drawn
