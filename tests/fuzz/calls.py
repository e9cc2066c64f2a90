"""Requests and reports into a real coordinator, through its gate, while its jobs run.

No call may fail from within, and nothing that a silo reports may make a job fail.
"""

import asyncio
import logging
import shutil
import time
from collections import Counter
from contextlib import closing, contextmanager
from datetime import timedelta
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import grpc
from prometheus_client import generate_latest

from federations import write_town
from fedkg.task.registry import get_task
from fedkg.transport.client import enrolment_statement
from fedkg.transport.messages import offer_to_wire
from fedkg.transport.options import PROTOCOL_HEADER
from fedkg.transport.pieces import piece_of
from fedkg_coordinator.admin import OWNER
from fedkg_coordinator.home import Home
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.server import assemble
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_coordinator.states import RUNNABLE, JobState
from fedkg_crypto.certificates import TlsKey
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import Identity, IdentityKey
from fedkg_crypto.secure_sum import CHECK_WORDS
from fedkg_proto import PROTOCOL
from fedkg_proto import fedkg_pb2 as wire
from fuzz.cases import as_bytes, building, edit, edit_pem, filled
from fuzz.samples import SALES_SETTINGS

METHODS = dict(wire.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name)
ANSWERS = 12
"""How many instructions each silo answers before a case ends."""


class Caller:
    """What gRPC tells the gate about a call."""

    def __init__(self, certificate):
        self._certificate, self.message = certificate, b""

    async def read(self):
        return self.message

    def auth_context(self):
        return {"x509_pem_cert": [self._certificate.pem.encode()]}

    def invocation_metadata(self):
        return [(PROTOCOL_HEADER, str(PROTOCOL))]

    async def abort(self, code, text):
        text.encode()
        assert code.name != "UNAVAILABLE", text
        raise grpc.aio.AbortError


@contextmanager
def raising_what_is_logged():
    log = BufferingHandler(1000)
    logging.getLogger("fedkg").addHandler(log)
    try:
        yield
    finally:
        logging.getLogger("fedkg").removeHandler(log)
    for record in log.buffer:
        if record.exc_info:
            raise record.exc_info[1]


class Target:
    def __init__(self, folder):
        home = Home.create(folder / "hub", CoordinatorSettings(address="127.0.0.1:1"))
        self.template, self.folder = home.folder, folder / "copy"
        roster, request = Roster(home), TlsKey().signing_request()
        self.keys = {name: IdentityKey.generate() for name in "abcd"}
        self.known = {
            "$request": request.encode(),
            "$catalog": get_task("poi").pack_public(write_town(folder / "data", "") / "catalog.csv"),
        }
        self.callers = {"owner": Caller(home.authority.issue_client(request, OWNER, timedelta(days=1)))}
        for name, key in self.keys.items():
            invited = roster.invite(name, "silo", request, 86_400, by="owner")
            raw, proof = key.identity.raw, key.sign(enrolment_statement(request))
            self.known |= {f"${name}": raw, f"${name}.proof": proof}
            enrolled = invited if name == "d" else roster.enrol(invited.subject, request, raw, proof)
            self.callers[name] = Caller(enrolled)
        home.database.close()

    def _submit(self, task, settings, **message):
        public = "$catalog" if task == "poi" else ""
        length = len(as_bytes(public, self.known))
        piece = {"offset": 0, "whole_length": length, "data": public}
        request = {"task": task, "epsilon": 4.0, "delta": 1e-6, "groups": 1, "settings": settings}
        request |= {"max_units": 1000, "colluders": 1, "least_cohort": 3, "start_from": "latest", "seed": 0}
        return [
            ["owner", "Upload", {"digest": {"$sha256": public}, "piece": piece}],
            ["owner", "Submit", {"request": request, "public": {"$sha256": public}} | message],
        ]

    def seeds(self):
        jobs = ("poi", {"rounds": 1, "steps": 1}), ("sales", SALES_SETTINGS)
        invite = {"name": "e", "role": "viewer", "signing_request": edit_pem("$request"), "valid_s": 60.0}
        enrol = {"signing_request": "$request", "identity": "$d", "proof": "$d.proof"}
        lists = [["owner", f"List{what}", {}] for what in ("Members", "Jobs", "Schedules")]
        status = {"datasets": [{"task": "poi", "name": "poi", "cost_left": 2.0}], "open_jobs": ["x"]}
        report = {
            "session": "s",
            "status": status | {"trusted": ["x"], "available": True},
            "leaving": False,
        }
        scripts = [
            [["owner", "Invite", invite], ["owner", "SetStanding", {"name": "e", "approved": False}]],
            [["d", "Enrol", enrol], ["a", "Renew", {"signing_request": edit_pem("$request")}]],
            [["a", "Describe", {}], ["owner", "ReadAudit", {"after": 1}], ["a", "Exchange", report], *lists],
            [["owner", "Unschedule", {"number": 1}], ["owner", "MakeReport", {"number": 1}]],
            [["a", "Fetch", {"digest": {"$sha256": "$catalog"}, "offset": 0}], ["a", "Fetch", edit("\n\1x")]],
        ]
        steer = [["owner", "Steer", {"number": 1, "action": action}] for action in ("pause", "cancel")]
        reports = [
            [0, {"accepted": {"next_step": 1}}],
            [0, {"refused": wire.BAD_KEYS, "ticket": 5}],
            [1, {"offer": {"identity": "$b", "key": "x", "signature": "y"}}],
            [3, {"release": {"offset": 4, "whole_length": 8, "data": ""}}],
            [3, {"words": edit("$zeros", [0, 8, "~" * 8])}],
            [4, {"words": edit("$zeros", [-1, 1, "~"], [0, 1, ""])}],
            [4, report],
        ]
        seeds = [{"calls": script} for script in scripts]
        for job in jobs:
            repeated = self._submit(*job, cron="0 2 * * mon", timezone="Europe/Paris", dry_run=False)
            seeds.append({"calls": [*repeated, *([n, "Exchange", report] for n in "abc"), *lists]})
            seeds.append({"calls": [*self._submit(*job, not_before=1e9), *steer, *lists, scripts[4][0]]})
            seeds += [{"calls": self._submit(*job), "reports": [each]} for each in reports]
        return seeds

    def check(self, case):
        with building():
            calls = [(self.callers[who], name, self._message(name, v)) for who, name, v in case["calls"][:12]]
            reports = dict(case.get("reports", ()))
        shutil.rmtree(self.folder, ignore_errors=True)
        home = Home(shutil.copytree(self.template, self.folder))
        with closing(home.database), raising_what_is_logged():
            asyncio.run(self._play(home, calls, reports))

    async def _play(self, home, calls, reports):
        self.service, self.gate, metrics = assemble(home)
        for call in calls:
            await self._call(*call)
        if reports and self.service.jobs.in_states(RUNNABLE):
            await self._run_job(reports)
        self.service.schedules.queue_due(time.time() + 400 * 86_400)
        generate_latest(metrics.registry)
        assert not [job.why for job in self.service.jobs.in_states([JobState.FAILED])]

    def _message(self, method, values):
        message = getattr(wire, METHODS[method].input_type.name)()
        if "$edit" in values:
            assert method != "Exchange", "it might wait"
            return as_bytes(values, self.known)
        values = values | {"at_once": True} if method == "Exchange" else values
        return filled(message, values, self.known).SerializeToString()

    async def _call(self, caller, method, message):
        """The answer, or None for a refusal."""
        types = METHODS[method]
        request, response = getattr(wire, types.input_type.name), getattr(wire, types.output_type.name)

        async def continuation(_):
            serve = getattr(self.service, method)
            return grpc.unary_unary_rpc_method_handler(serve, request.FromString, response.SerializeToString)

        details = SimpleNamespace(method=f"/fedkg.v1.Coordinator/{method}")
        handler = await self.gate.intercept_service(continuation, details)
        caller.message = message
        try:
            return response.FromString(await handler.stream_unary(None, caller))
        except grpc.aio.AbortError:
            return None

    async def _run_job(self, changes):
        """Three silos release zeros, whose masks cancel. `changes` go into the answers of the first."""
        running = asyncio.create_task(self.service.runner.run())
        status = wire.SiloStatus(trusted=[k.identity.fingerprint for k in self.keys.values()], available=True)
        reports, answered, idle = {name: wire.Report() for name in "abc"}, Counter(), 0
        try:
            while answered["a"] < ANSWERS and idle < 100 and not running.done():
                for name, report in reports.items():
                    whole = wire.Report(session=b"1", status=status, at_once=True)
                    whole.MergeFrom(report)
                    asked = await self._call(self.callers[name], "Exchange", whole.SerializeToString())
                    reports[name] = wire.Report()
                    if asked and asked.ticket:
                        with building():
                            change = dict(changes.get(answered[name], {}) if name == "a" else {})
                            reports[name] = self._answer(name, asked, change)
                        answered[name], idle = answered[name] + 1, 0
                idle += 1
                await asyncio.sleep(0.002 if idle > 5 else 0)
            if running.done():
                running.result()
        finally:
            running.cancel()

    def _answer(self, name, asked, change):
        report, words = (
            wire.Report(ticket=asked.ticket, accepted=wire.Accepted()),
            change.pop("words", "$zeros"),
        )
        if asked.HasField("proposal"):
            members = [Identity(raw) for raw in asked.proposal.members]
            handshake = Handshake(self.keys[name], sha256(asked.proposal.spec), members)
            report.offer.CopyFrom(offer_to_wire(handshake.offer))
        elif asked.HasField("step"):
            zeros = bytes((asked.step.params.size + CHECK_WORDS) * asked.step.params.bits // 8)
            report.release.CopyFrom(piece_of(as_bytes(words, {"$zeros": zeros}), 0))
        return filled(report, change, self.known)
