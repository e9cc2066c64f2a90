apiVersion: v2
name: fedkg-silo
description: One silo of a fedkg federation. Name the release after the silo.
version: 0.1.0
appVersion: 0.1.0
