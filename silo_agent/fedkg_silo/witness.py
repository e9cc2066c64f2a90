"""Peers witness each other's public record, so that a restored or copied silo learns what it forgot.

Each cohort offer carries the silo's running total and the latest totals that it has seen each other member
sign. A total is known by its random mark, not by its size: a restored silo that has run other jobs since
may have reached the same figure. Everything here is public record, and none of it depends on a balance.
"""

import os
from collections.abc import Sequence
from datetime import UTC, datetime

from fedkg.privacy.accounting import epsilon_of
from fedkg.service import logs
from fedkg_crypto.cohort import MAX_TALLIES, Offer
from fedkg_crypto.identity import Identity
from fedkg_crypto.tally import MARK_BYTES, MAX_MARKS, Tally
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import ledger
from fedkg_silo.home import Home
from fedkg_silo.refusal import Refusal

# A copy that has lost more jobs than this finds no mark that it knows, and is charged the whole total.
_ANCESTORS = 15


def forfeit_if_copied(home: Home) -> list[int]:
    """The numbers of the jobs that were under way when the folder was copied. They end as wholly spent.

    Witnesses know which jobs a silo joined, but not how much of an open one the original went on to send.
    """
    with home.database.transaction():
        location, recorded = home.location(), home.ledger.record().location
        if location == recorded:
            return []
        forfeited = home.ledger.forfeit_open_jobs() if recorded else []
        home.journal.append("locate", location=location)
    return forfeited


class Witness:
    """For one run of the agent."""

    def __init__(self, home: Home) -> None:
        self._home, self._started = home, ledger.now()
        self._shown: list[bytes] = []
        self._second_copy = ""
        if forfeited := forfeit_if_copied(home):
            logs.warning(
                "the silo's folder is a copy, so its open jobs count as wholly spent", jobs=forfeited
            )

    def check_only_copy(self) -> None:
        if self._second_copy:
            raise Refusal(wire.SECOND_COPY, self._second_copy)

    def own_tally(self, job: bytes) -> Tally:
        """It includes the whole of this job, and is on disk when this returns."""
        home = self._home
        with home.database.transaction():
            account, record = home.ledger.open_account(job), home.ledger.record()
            if not (account.signed and record.last_signed):
                # Naming the tallies that peers still show lets them drop those.
                earlier = dict.fromkeys([*reversed(list(record.totals)[-_ANCESTORS:]), *self._shown])
                marks = [os.urandom(MARK_BYTES), *earlier][:MAX_MARKS]
                total = record.total + (0 if account.signed else account.reserved)
                home.journal.append("sign", job=job.hex(), total=total, marks=[mark.hex() for mark in marks])
            signed = home.ledger.record().last_signed
        assert signed
        time = datetime.fromisoformat(signed["time"]).timestamp()
        return Tally.sign(home.identity_key, signed["total"], time, [*map(bytes.fromhex, signed["marks"])])

    def seen(self, members: Sequence[Identity]) -> dict[Identity, list[Tally]]:
        query = "SELECT tally FROM witnessed WHERE member = ? ORDER BY rowid"
        return {each: [Tally(row[0]) for row in self._home.database.run(query, each.raw)] for each in members}

    def observe(self, offers: Sequence[Offer]) -> None:
        """Takes a cohort's verified offers, before its masks are used. Raises if the silo was behind.

        It must then offer again, since its peers hold a total from before the charge.
        """
        own = self._home.identity_key.identity
        others = [offer for offer in offers if offer.member != own]
        # A false one is passed over: refusing it would let one member keep another out.
        shown = {t for offer in others for t in offer.sightings[own].tallies}
        genuine = sorted((each for each in shown if each.is_signed_by(own)), key=lambda each: each.total)
        with self._home.database.transaction():
            for offer in others:
                self._keep(offer.member, offer.tally)
            charged = [cost for tally in genuine if (cost := self._charge(tally)) is not None]
        self._shown = [tally.mark for tally in genuine]
        if charged:
            epsilon = round(epsilon_of(sum(charged), self._home.policy.delta), 3)
            logs.warning("this silo was restored or copied, and is charged what it forgot", epsilon=epsilon)
            self.check_only_copy()
            raise Refusal(wire.RECORD_BEHIND)

    def _keep(self, member: Identity, new: Tally) -> None:
        """A tally gives way only to one that includes it. A higher one may be from a copy that lacks it."""
        held = self.seen([member])[member]
        if any(new.mark in tally.marks for tally in held):
            return
        kept = [new, *(tally for tally in held if tally.mark not in new.marks)]
        self._home.database.run("DELETE FROM witnessed WHERE member = ?", member.raw)
        for tally in sorted(kept, key=lambda each: each.total)[-MAX_TALLIES:]:
            self._home.database.run("INSERT INTO witnessed VALUES (?, ?)", member.raw, tally.raw)

    def _charge(self, tally: Tally) -> float | None:
        """What the other copy signed for beyond the last total that both know. None if nothing is new."""
        record = self._home.ledger.record()
        if tally.mark in record.totals or tally.mark in record.covered:
            return None
        cost = max(tally.total - max(record.totals.get(mark, 0.0) for mark in tally.marks), 0.0)
        if second_copy := tally.time > self._started:
            self._second_copy = (
                f"a second copy of {self._home.credentials().own.subject.name} joined a job at "
                f"{datetime.fromtimestamp(tally.time, UTC):%Y-%m-%d %H:%M} UTC, while this one was running; "
                "stop one of the two for good, and restart the other"
            )
        marks = [mark.hex() for mark in tally.marks]
        self._home.journal.append(
            "charge", cost=cost, total=tally.total, marks=marks, second_copy=second_copy
        )
        return cost
