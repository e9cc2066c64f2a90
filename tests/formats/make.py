"""Writes `version-N.tar.xz`: every stored format, made by this version from synthetic data.

Run it once for each release that changes a format, and never replace an archive that was released.
Its keys were made for it and protect nothing.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import fedkg
from federations import Federation, wait_for
from fedkg.task.registry import get_task
from fedkg_cli.federation import COORDINATOR


def make(folder, kept):
    with Federation(folder) as federation:
        federation.set_up("abc")
        federation.finish(federation.submit("--rounds", 1, "--set", "steps=2", "--set", "stgan=false"))
        federation.submit("--cron", "0 2 1 1 *")
        federation.admin("invite", "d", "--out", kept / "d.invitation")
        wait_for(lambda: federation.silo("a").registry.now().dataset(None).fitted_job)
        federation.run("a", "silo", "forget", "a-user-0")
        federation.run(COORDINATOR, "coordinator", "backup", kept / "hub.backup")
        federation.stop("a")
        federation.stop(COORDINATOR)
    shutil.copytree(federation.home("a") / "silo", kept / "silo")
    shutil.copytree(federation.home(COORDINATOR) / "coordinator", kept / "coordinator")
    shutil.copytree(federation.data, kept / "poi-data")
    for method in "private", "published":
        fedkg.simulate("poi", kept / "poi-data", folder / method, method=method, settings={"rounds": 1})
        shutil.copytree(folder / method / "models/a", kept / f"poi-{method}")
    settings = get_task("sales").write_demo_data(folder / "sales-data") | {"rounds": 1}
    name = min(fedkg.simulate("sales", folder / "sales-data", folder / "sales", settings=settings).models)
    shutil.copytree(folder / "sales/models" / name, kept / "sales-private")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (kept := Path(scratch, "kept")).mkdir()
        make(Path(scratch), kept)
        with tarfile.open(Path(__file__).with_name(f"version-{sys.argv[1]}.tar.xz"), "x:xz") as archive:
            archive.add(kept, ".")
