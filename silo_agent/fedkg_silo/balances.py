"""What each unit has paid: an individual privacy filter (Koskela, Tobaben and Honkela, arXiv 2209.15596).

Balances are data. They decide only whose vectors count in a release, never what the silo answers. A unit's
balance follows from its own rows and the public record, so no unit's admission depends on another's.

A unit pays for two sorts of job:

- Those that admitted its id, from any data set with the same id column.
- Those that may have read it under an id that the silo cannot match, if it existed by then: jobs on another
  id column, jobs from a ledger of format 1, jobs paid by period, and charges for a restored or copied silo.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedkg.storage.journal import Journal
from fedkg.task.units import UnitSpans
from fedkg_silo import ledger
from fedkg_silo.id_space import IdSpace
from fedkg_silo.ledger import Account, Ledger, Record
from fedkg_silo.unit_table import Flags, Floats, Positions, UnitTable


@dataclass(frozen=True)
class Costs:
    """In mu², for each unit in a data set."""

    spent: Floats
    committed: Floats
    """With what open jobs have reserved."""


class Balances:
    def __init__(
        self, journal: Journal, ledger: Ledger, unit_keys: Callable[[Sequence[str]], NDArray[np.uint64]]
    ) -> None:
        self._journal, self._ledger, self._unit_keys = journal, ledger, unit_keys

    def check(self) -> None:
        """Raises if they are damaged."""
        with self._journal.database.transaction():
            self._load()

    def note(self, dataset: str, spans: UnitSpans) -> None:
        """Remembers which units are in a data set now, so that those who come later count as new."""
        keys = self._unit_keys(spans.ids)
        with self._journal.database.transaction():
            record, table = self._load()
            _look(table, record, dataset, keys, spans)
            table.save(self._journal, dataset=dataset, cap=0)

    def admit(
        self, job: bytes, spans: UnitSpans, ids: Collection[str], *, cap: float, closed_from: float = math.inf
    ) -> dict[str, bool]:
        """Whether each of `ids`, the job's units, counts in its releases. On disk when this returns.

        The first call admits those whose balance covers the job. Later ones add nobody, and leave out only
        those whom a lower `cap` or a new charge puts over. `spans` cover the whole data set. In a job that
        is paid by period, `closed_from` is the start of that period.

        Every unit takes the same work, whatever its balance.
        """
        keys, name = self._unit_keys(spans.ids), job.hex()
        in_job = np.fromiter(map(set(ids).__contains__, spans.ids), bool, len(keys))
        with self._journal.database.transaction():
            account = self._ledger.open_account(job)
            record, table = self._load()
            positions = _look(table, record, account.dataset, keys, spans)
            if account.period is None:
                ahead = np.isfinite(spans.last) & (spans.last > ledger.now())
                np.maximum.at(table.read_ahead, positions, np.where(ahead, spans.last, -math.inf))
            if account.per_period:
                can_pay = table.read_ahead < closed_from
            else:
                others = _costs(table, record, account.space, leaving_out=account).committed
                can_pay = others + account.reserved <= cap
            terms = np.array([cap, len(record.charges)])
            if name not in table.admitted:
                admitted = table.flags_at(positions[in_job]) & can_pay
            else:
                admitted = table.flags(table.admitted[name])
                if cap < table.terms[name][0] or len(record.charges) > table.terms[name][1]:
                    _settle(table, account, admitted & ~can_pay)
                    admitted &= can_pay
            table.admitted[name], table.terms[name] = np.packbits(admitted), terms
            table.save(self._journal, dataset=account.dataset, job=name, cap=cap)
        return dict(zip(spans.ids, admitted[positions].tolist(), strict=True))

    def costs(self, space: IdSpace, spans: UnitSpans | None) -> Costs | None:
        """For these units or, without `spans`, those last seen in the data set. It writes nothing."""
        keys = self._unit_keys(spans.ids if spans else ())
        with self._journal.database.transaction():
            record, table = self._load()
            if spans:
                _look(table, record, space.dataset, keys, spans)
            if space.dataset not in table.present:
                return None
            present, costs = table.flags(table.present[space.dataset]), _costs(table, record, space)
        return Costs(costs.spent[present], costs.committed[present])

    def _load(self) -> tuple[Record, UnitTable]:
        record = self._ledger.record()
        table = UnitTable.load(self._journal, record.balances_digest)
        for name in list(table.admitted):
            if not (account := record.accounts[bytes.fromhex(name)]).open:
                _settle(table, account, table.flags(table.admitted.pop(name)))
                del table.terms[name]
        return record, table


def _look(
    table: UnitTable, record: Record, dataset: str, keys: NDArray[np.uint64], spans: UnitSpans
) -> Positions:
    positions = table.positions(keys)
    # A unit that is here now may have arrived at any time since the last look, whatever its rows' dates.
    earliest = math.nextafter(record.looked[dataset], math.inf)
    np.minimum.at(table.since, positions, np.minimum(spans.first, earliest))
    table.present[dataset] = np.packbits(table.flags_at(positions))
    return positions


def _is_paid_by_id(account: Account) -> bool:
    return account.space.column is not None and not (account.per_period or account.from_format_1)


def _settle(table: UnitTable, account: Account, units: Flags) -> None:
    """These units are done with the job: they pay for what it has sent, and the rest returns."""
    if (column := account.space.column) and _is_paid_by_id(account):
        table.paid[column] = table.paid_under(column) + units * account.spent


def _costs(table: UnitTable, record: Record, space: IdSpace, leaving_out: Account | None = None) -> Costs:
    spent = table.paid_under(space.column) if space.column else np.zeros(len(table))
    committed = spent.copy()
    for name, bitmap in table.admitted.items():
        account = record.accounts[bytes.fromhex(name)]
        if account is not leaving_out and _is_paid_by_id(account) and account.space.shares_ids_with(space):
            admitted = table.flags(bitmap)
            spent += admitted * account.spent
            committed += admitted * account.committed
    unmatched = np.array(sorted(_unmatched(record, space, leaving_out))).reshape(-1, 3)
    # Row i is the sum of all from the i-th on, which is what a unit that existed by then pays.
    later = np.vstack([unmatched[::-1, 1:].cumsum(0)[::-1], [0, 0]])
    first = np.searchsorted(unmatched[:, 0], table.since)
    return Costs(spent + later[first, 0], committed + later[first, 1])


def _unmatched(
    record: Record, space: IdSpace, leaving_out: Account | None
) -> Iterator[tuple[float, float, float]]:
    """(time, spent, committed) for each cost that falls on every unit that existed by that time."""
    for charge in record.charges:
        yield charge.time, charge.cost, charge.cost
    for account in record.accounts.values():
        matched = _is_paid_by_id(account) and account.space.shares_ids_with(space)
        if account is not leaving_out and not matched and account.space.overlaps(space):
            until = max(account.until, record.balances_since) if account.from_format_1 else account.until
            yield (
                min(until, account.period.end if account.period else until),
                account.spent,
                account.committed,
            )
