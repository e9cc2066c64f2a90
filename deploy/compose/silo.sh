#!/bin/sh
# Runs the silo named $1. The first time, it joins, and swaps fingerprints with the other silos directly.
set -eu
name=$1

if [ ! -e "$FEDKG_HOME/enrolled" ]; then
    python "$(dirname "$0")/city.py" "silos/$name.csv" "$FEDKG_HOME/check-ins.csv"
    fedkg silo join "$INVITATIONS/$name" --if-new --task poi --data "$FEDKG_HOME/check-ins.csv" \
        > "$FINGERPRINTS/$name.draft"
    mv "$FINGERPRINTS/$name.draft" "$FINGERPRINTS/$name"

    set --
    for other in $SILOS; do
        until [ -e "$FINGERPRINTS/$other" ]; do sleep 1; done
        set -- "$@" "$(cat "$FINGERPRINTS/$other")"
    done
    fedkg silo trust "$@"
    touch "$FEDKG_HOME/enrolled"
fi

exec fedkg silo run
