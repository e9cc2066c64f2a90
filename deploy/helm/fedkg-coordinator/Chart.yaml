apiVersion: v2
name: fedkg-coordinator
description: The coordinator of a fedkg federation
version: 0.1.0
appVersion: 0.1.0
