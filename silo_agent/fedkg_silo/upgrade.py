"""Corrects the cards of release 0.1.0, whose epsilon covered only the silo's part in a model's last job."""

import shutil
from pathlib import Path

from fedkg.privacy.accounting import cost_of, lineage_guarantee
from fedkg.privacy.lineage import Lineage
from fedkg.storage.checksums import check_checksums, write_checksums
from fedkg.storage.files import replacing
from fedkg.task.card import CARD_FILE, read_card
from fedkg_silo.home import Home
from fedkg_silo.ledger import RELEASE, Receipt
from fedkg_silo.lineage import known_jobs, whole_job
from fedkg_silo.shared_model import stored_job, stored_spec
from fedkg_silo.versions import Versions


def correct_cards(home: Home, dataset: str) -> None:
    """Raises each card's epsilon to cover the jobs that came before it. Does nothing the second time."""
    versions = Versions(home, dataset)
    if versions.dataset.cards_corrected:
        return
    with versions.changing():
        first_version = _record_earlier_receipts(home, dataset)
        known = known_jobs(home, dataset)
        for version in versions.usable():
            before = (known[job] for job, first in first_version.items() if first <= version)
            _raise_epsilon(versions.path(version), Lineage.of(before))
        home.journal.append("correct", dataset=dataset)


def _record_earlier_receipts(home: Home, dataset: str) -> dict[bytes, int]:
    """Adds the receipts that release 0.1.0 did not write. Gives the first version that may know each job."""
    first_version: dict[bytes, int] = {}
    fitted, newest = [], 0
    for entry in home.journal.entries(skip=RELEASE):
        fields = entry.fields
        if fields.get("dataset") != dataset:
            continue
        if entry.event == "promote":
            newest = max(newest, fields["version"])
        elif entry.event in ("accept", "receive", "fitted"):
            job = bytes.fromhex(fields["job"])
            # "fitted" is written after the version that it led to.
            first_version.setdefault(job, newest + (entry.event != "fitted"))
            if entry.event == "fitted":
                fitted.append(job)
    # Only the last model's job was kept. Another that the silo took no part in counts as the largest allowed.
    largest = Lineage(cost_of(home.policy.epsilon_per_job, home.policy.delta), 1)
    accounts, stored = home.ledger.accounts(), stored_job(home, dataset)
    received = {
        job: Lineage(accounts[job].reserved, accounts[job].colluders) if job in accounts else largest
        for job in fitted
        if job != stored
    }
    if stored and (spec := stored_spec(home, dataset)):
        received[stored] = whole_job(spec)
    for job, lineage in received.items():
        if job not in home.ledger.receipts(dataset):
            home.ledger.record_receipt(job, Receipt(dataset, lineage, final=True))
    return first_version


def _raise_epsilon(folder: Path, lineage: Lineage) -> None:
    card = read_card(folder)
    if not (old := card.guarantee):
        return
    new = lineage_guarantee(lineage, delta=old.delta, unit=old.unit)
    worst = {"epsilon": max(old.epsilon, new.epsilon), "colluders": min(old.colluders, new.colluders)}
    corrected = card.model_copy(update={"guarantee": old.model_copy(update=worst)})
    if corrected != card:
        # New checksums must not hide old damage.
        check_checksums(folder)
        with replacing(folder) as draft:
            shutil.copytree(folder, draft)
            (draft / CARD_FILE).write_text(corrected.model_dump_json(indent=2), encoding="utf-8")
            write_checksums(draft)
