"""HTTP on loopback, never through a proxy."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection


def fetch(address, path, body=None, headers=None):
    """The answer's text, or None unless it came and was 200."""
    with suppress(ConnectionError), closing(HTTPConnection(address, timeout=60)) as connection:
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        return answer.read().decode() if answer.status == 200 else None
