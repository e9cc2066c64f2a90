#!/bin/bash
# Runs as root in the guest. /mnt holds what test_systemd.py prepared, and takes the results.
set -euxo pipefail
exec > /mnt/guest.log 2>&1
trap 'journalctl --unit "fedkg-*" --no-pager > /mnt/journal.log; sync' EXIT
cd /mnt

# The host's packages stand in for `pip install`, which would need a network.
python3 -m venv --without-pip /opt/fedkg
mkdir /opt/packages
mount -t 9p -o ro,cache=loose,msize=512000 packages /opt/packages
cp -a source /opt/source
printf '%s\n' /opt/packages /opt/source > "$(echo /opt/fedkg/lib/python3*/site-packages)/host.pth"
printf '#!/opt/fedkg/bin/python\nfrom fedkg_cli.main import main\nmain()\n' > /opt/fedkg/bin/fedkg
chmod 755 /opt/fedkg/bin/fedkg

# As in docs/deploying.md.
install -m 644 deploy/systemd/sysusers.conf -D /etc/sysusers.d/fedkg.conf && systemd-sysusers
cp -r deploy/systemd/fedkg-* /etc/systemd/system/ && systemctl daemon-reload

cp -r data/silos /srv/fedkg
cp -a hub /var/lib/fedkg-coordinator && chown -R fedkg-coordinator: /var/lib/fedkg-coordinator
cp -a silos/north /var/lib/fedkg-silo && chown -R fedkg-silo: /var/lib/fedkg-silo
cp -a silos/south /root/south

logged() {
    until journalctl --unit "$1" --grep "$2" --quiet > /dev/null; do
        systemctl is-active --quiet "$1"
        sleep 5
    done
}

/opt/fedkg/bin/fedkg silo run --home /root/south --metrics 127.0.0.1:9466 &
systemctl enable --now fedkg-coordinator fedkg-silo
logged fedkg-coordinator "job (finished|failed|paused)"
kill -9 $!
logged fedkg-silo "promoted a model|refitting the personal model failed"
curl --silent --fail http://127.0.0.1:9464/metrics > coordinator.metrics
curl --silent --fail http://127.0.0.1:9465/metrics > silo.metrics

systemctl enable --now fedkg-serve fedkg-refresh.timer
logged fedkg-serve listening
curl --silent --fail --retry 20 --retry-all-errors --json '{"user_id": "north-user-0"}' \
    --header "Authorization: Bearer $(cat /var/lib/fedkg-silo/silo/serve.token)" \
    http://127.0.0.1:8080/recommend > answer.json
systemctl show --property=ActiveState,Triggers fedkg-refresh.timer > timer.state

for unit in coordinator silo serve; do
    process=/proc/$(systemctl show --property=MainPID --value "fedkg-$unit")
    cp "$process/status" "$unit.status"
    cp "$process/mounts" "$unit.mounts"
done
systemctl stop fedkg-serve fedkg-silo fedkg-coordinator
systemctl start fedkg-refresh
for unit in coordinator silo serve refresh; do
    systemctl show --property=Result,ExecMainStatus,NRestarts "fedkg-$unit" > "$unit.result"
done
