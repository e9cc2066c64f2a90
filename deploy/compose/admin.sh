#!/bin/sh
# Invites the silos and submits a job, which waits for them. A second run spends no more budget.
set -eu

for name in $SILOS; do
    [ -e "$INVITATIONS/$name" ] || fedkg admin invite "$name" --out "$INVITATIONS/$name"
done

jobs=$(fedkg admin jobs --json)
if [ "$jobs" = "[]" ]; then
    python "$(dirname "$0")/city.py" catalog.csv "$FEDKG_HOME/catalog.csv"
    fedkg admin submit poi --catalog "$FEDKG_HOME/catalog.csv"
fi
