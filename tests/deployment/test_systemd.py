"""The units run under systemd in an emulated Debian guest, which has no network card.

Emulation is slow, so the silos enrol and the job is queued on the host. The guest does the rest.
"""

import compileall
import resource
import shutil
import subprocess
import sysconfig
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from federations import QUICK, Federation, write_town
from fedkg_cli.federation import COORDINATOR
from fedkg_silo import datasets
from monitoring.rig import DEPLOY, ROOT, program

pytestmark = pytest.mark.deployment

GUEST = ROOT / ".tools/guest"
SILOS, SERVICES = ("north", "south"), ("coordinator", "silo", "serve")
CPU_LIMIT_S = 900
KERNEL_OPTIONS = (
    "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off systemd.default_timeout_start_sec=0 "
    "systemd.run_success_action=poweroff-immediate systemd.run_failure_action=poweroff-immediate "
    "systemd.run=\"/bin/sh -c 'mount -t 9p work /mnt && bash /mnt/guest.sh'\""
)


def prepare(folder):
    with Federation(folder) as federation:
        federation.data = write_town(folder / "data", SILOS, users=3, visits=5)
        federation.start_coordinator()
        joining = "--task=poi", "--policy=least_cohort=2", "--data"
        federation.enrol({name: [*joining, federation.data / f"silos/{name}.csv"] for name in SILOS})
        federation.submit("--least-cohort=2", "--rounds=1", "--set=steps=2", "--deadline=1800", *QUICK)
        assert federation.stop(COORDINATOR) == 0
    for name in SILOS:
        silo = federation.silo(name)
        dataset = silo.registry.now().dataset(None)
        datasets.register(silo, replace(dataset, path=Path(f"/srv/fedkg/{name}.csv")))
        silo.database.close()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        shutil.copytree(ROOT / package, folder / "source" / Path(package).name)
    compileall.compile_dir(folder / "source", quiet=1)
    shutil.copytree(DEPLOY / "systemd", folder / "deploy/systemd")
    shutil.copy(Path(__file__).with_name("guest.sh"), folder)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    assert (GUEST / "root.img").exists(), "run .ci/install-deployment-tools"
    prepare(folder := tmp_path_factory.mktemp("guest"))
    words = [
        *(program("qemu-system-x86_64"), "-accel", "tcg", "-cpu", "Nehalem", "-m", "3G"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-serial", f"file:{folder}/console.log", "-device", "virtio-rng-pci"),
        *("-kernel", GUEST / "vmlinuz", "-initrd", GUEST / "initrd.img", "-append", KERNEL_OPTIONS),
        *("-drive", f"file={GUEST}/root.img,format=raw,if=virtio,snapshot=on"),
        *("-virtfs", f"local,path={folder},mount_tag=work,security_model=none"),
        "-virtfs",
        f"local,path={sysconfig.get_path('purelib')},mount_tag=packages,security_model=none,readonly=on",
    ]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL) as guest:
        try:
            resource.prlimit(guest.pid, resource.RLIMIT_CPU, (CPU_LIMIT_S, CPU_LIMIT_S))
            assert guest.wait(3600) == 0, f"see the logs in {folder}"
        finally:
            guest.kill()
    return lambda name: (folder / name).read_text()


def test_the_units_finish_a_job_and_serve_its_model(results):
    assert 'fedkg_job_state{dataset="poi",state="finished"} 1.0' in results("coordinator.metrics")
    assert "fedkg_silo_refit_failures_total 0.0" in results("silo.metrics")
    assert "place-" in results("answer.json")


@pytest.mark.parametrize("unit", SERVICES)
def test_a_service_runs_inside_the_sandbox(results, unit):
    fields = (line.split(":", 1) for line in results(f"{unit}.status").splitlines())
    status = {name: value.strip() for name, value in fields}
    assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapBnd"], 16)) == ("2", "1", 0)
    assert status["Umask"] == "0077" and not status["Uid"].startswith("0")
    modes = {line.split()[1]: line.split()[3][:2] for line in results(f"{unit}.mounts").splitlines()}
    state = "/var/lib/fedkg-coordinator" if unit == "coordinator" else "/var/lib/fedkg-silo"
    assert (modes["/"], modes[state]) == ("ro", "rw")


@pytest.mark.parametrize("unit", [*SERVICES, "refresh"])
def test_a_unit_ends_cleanly_and_was_never_restarted(results, unit):
    assert set(results(f"{unit}.result").split()) == {"Result=success", "ExecMainStatus=0", "NRestarts=0"}


def test_the_timer_is_armed(results):
    assert set(results("timer.state").split()) == {"ActiveState=active", "Triggers=fedkg-refresh.service"}
