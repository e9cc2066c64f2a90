"""Instructions into a real silo: job specs, cohorts, params, pieces and models' parts.

The silo may only answer or refuse, and its ledger must hold exactly the releases that left it.
"""

import json
import shutil
from contextlib import closing
from functools import lru_cache

from fedkg.engine.job import Job
from fedkg.engine.spec import JobRequest, JobSpec
from fedkg.errors import InputError
from fedkg.privacy.accounting import cost_of
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg.transport.client import Client
from fedkg.transport.messages import params_to_wire
from fedkg.transport.pieces import piece_of
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.hashing import sha256
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets
from fedkg_silo.home import Home
from fedkg_silo.responder import Responder
from fedkg_silo.worker import Worker
from fuzz.cases import as_bytes, building, edit, edit_tensors, filled
from fuzz.samples import SALES_SETTINGS, sales_rows
from stand_ins import StandInCoordinator


class Downloads(Client):
    """The real download loop, over pieces that the case has changed."""

    def __init__(self, credentials):
        super().__init__(credentials)
        self.blobs, self.changes = {}, wire.Piece()

    def call(self, _method, request):
        if request.digest not in self.blobs:
            raise InputError("the coordinator no longer holds what was asked for")
        piece = piece_of(self.blobs[request.digest], request.offset)
        piece.MergeFrom(self.changes)
        return piece

    def _call_each(self, method, requests):
        return (self.call(method, request) for request in requests)


class Target:
    def __init__(self, folder):
        hub = StandInCoordinator(folder, "abc")
        self.template, self.home = hub.homes["a"], folder / "copy"
        (sales := folder / "sales.csv").write_text(sales_rows())
        datasets.register(self.template, datasets.examine(sales, ReadOptions(), task="sales", name=None))
        self.keys = {name: home.identity_key for name, home in hub.homes.items()}
        self.publics = {"poi": hub.public, "sales": get_task("sales").pack_public(None)}
        self.downloads = Downloads(self.template.credentials())
        self.template.database.close()

    def _spec(self, task, settings):
        request = JobRequest(task=task, settings=settings)
        spec = request.fix(number=1, cost=cost_of(3, 1e-6), public=self.publics[task], roster_size=3)
        return json.loads(spec.to_bytes()) | {"nonce": "0"}

    def seeds(self):
        job_offer = {"job_offer": {"spec": "$spec"}}
        offers = [{"identity": f"${n}", "key": f"${n}.key", "signature": f"${n}.signature"} for n in "abc"]
        form = [
            {"proposal": {"spec": "$spec", "members": ["$a", "$b", "$c"]}},
            {"cohort": {"offers": offers}},
        ]
        end = {"outcome": {"job": "$job", "spec": "$spec"}}
        params = {"step": 1, "group": 0, "size": 9, "members": 3, "bits": 32, "clip": 1.0, "grid": 0.5}
        damage = [
            edit("$part", [20, 1, "1"]),
            edit_tensors("$part", fill=3e38, every=2),
            edit_tensors("$part", fill=-7),
            edit_tensors("$part", dtype="int32", rows=1, shape=[-1], name="other"),
        ]
        seeds = []
        for spec in self._spec("poi", {"rounds": 1, "steps": 2}), self._spec("sales", SALES_SETTINGS):
            steps = JobSpec.parse(spec).steps
            firsts = [{"step": {"params": {"step": step.index}}} for step in steps if step.in_stage == 0]
            scripts = [
                [job_offer, {"ticket": 7}, {"outcome": {"job": "$job"}}, job_offer],
                [*form, firsts[0], firsts[0], {"more": {"offset": 8}}, {"step": {"params": params}}, end],
                [end | {"parts": [[0, damage[0]]], "piece": {"offset": 0, "whole_length": 0, "data": ""}}],
                [{"outcome": {"job": "", "model": {"parts": {"x": "y"}, "enclosed": ["z"]}}}],
                *([*form, first | {"parts": [[n, damage[n % 4]]]}] for n, first in enumerate(firsts * 2)),
            ]
            seeds += [{"spec": spec, "instructions": script} for script in scripts]
        return seeds

    def check(self, case):
        with building():
            text, script = as_bytes(case["spec"], {}), list(case["instructions"])[:8]
        known = {"$spec": text, "$job": sha256(text)} | {
            f"${n}": k.identity.raw for n, k in self.keys.items()
        }
        self.downloads.blobs = {sha256(public): public for public in self.publics.values()}
        shutil.rmtree(self.home, ignore_errors=True)
        home, sent = Home(shutil.copytree(self.template.folder, self.home)), set()
        with closing(home.database):
            silo = Responder(home, self.downloads.fetch, Worker(home))
            for entry in script:
                with building():
                    instruction = self._instruction(dict(entry), known)
                report = silo.answer(instruction)
                silo.status()
                if report.HasField("offer"):
                    self._note_offers(report.offer, known)
                if instruction.HasField("step") and report.HasField("release"):
                    assert report.release.whole_length == len(report.release.data)
                    sent.add(sha256(report.release.data).hex())
            recorded = [
                entry.fields["digest"] for entry in home.journal.entries() if entry.event == "release"
            ]
            assert sorted(recorded) == sorted(sent)
            for name in self.publics:
                assert 0 <= home.ledger.spent(name) <= home.ledger.committed(name) <= cost_of(8, 1e-6)

    def _note_offers(self, own, known):
        members = [key.identity for key in self.keys.values()]
        for name, key in self.keys.items():
            offer = own if name == "a" else Handshake(key, known["$job"], members).offer
            known |= {f"${name}.key": offer.key, f"${name}.signature": offer.signature}

    @lru_cache(maxsize=16)  # noqa: B019
    def _honest(self, text):
        spec = JobSpec.from_bytes(text)
        job = Job(spec, self.publics[spec.task])
        return job, job.start().for_silos

    def _instruction(self, entry, known):
        """What an honest coordinator would send, with the entry's values set over it."""
        instruction, damage = wire.Instruction(), entry.pop("parts", [])
        self.downloads.changes = filled(wire.Piece(), entry.pop("piece", {}), known)
        if "step" in entry or "spec" in entry.get("outcome", ()):
            job, snapshot = self._honest(known["$spec"])
            parts = {name: part.data for name, part in snapshot.parts.items()}
            for number, change in damage:
                name = sorted(parts)[number % len(parts)]
                parts[name] = as_bytes(change, {"$part": parts[name]})
            self.downloads.blobs |= {sha256(data): data for data in parts.values()}
            model = wire.Model(parts={name: sha256(data) for name, data in parts.items()})
            if "step" in entry:
                step = job.spec.steps[entry["step"]["params"]["step"] % len(job.spec.steps)]
                params = params_to_wire(job.request(step, snapshot, 3).params)
                instruction.step.CopyFrom(wire.Step(job=known["$job"], params=params, model=model))
            else:
                instruction.outcome.model.CopyFrom(model)
        return filled(instruction, entry, known)
