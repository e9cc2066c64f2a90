"""A case is a JSON document, so that one mutator serves every target and a finding can be read.

Where a case gives bytes or text, it may write:

    "$name"                                  what the target knows by that name, such as a fresh key
    {"$edit": bytes, "splices": [[at, cut, "new"], ...]}      `at` is an offset, or a text to find
    {"$pem": bytes, "splices": ...}          the same inside the PEM armour
    {"$tensors": bytes, "changes": [...]}    a safetensors file with some tensors changed
    {"$repeat": bytes, "times": n}
    {"$sha256": bytes}
    any other object or list                 its JSON
"""

import base64
import json
from contextlib import contextmanager

import safetensors.torch
import torch
from google.protobuf.descriptor import FieldDescriptor

from fedkg_crypto.hashing import sha256

LARGEST = 1 << 21


class Unusable(Exception):
    """A mutation broke the case's own form, so nothing reached the product."""


@contextmanager
def building():
    """Around a target's own reading of a case, and never around a call of the product."""
    try:
        yield
    except Exception as error:
        raise Unusable(repr(error)) from error


def edit(value, *splices):
    return {"$edit": value, "splices": [*splices] or [[0, 0, ""]]}


def edit_pem(value, *splices):
    return {"$pem": value, "splices": [*splices] or [[0, 0, ""]]}


def edit_tensors(value, **change):
    return {"$tensors": value, "changes": [{"tensor": 0} | change]}


def spliced(data, splices):
    for at, cut, new in splices:
        at = data.index(at.encode()) if isinstance(at, str) else at % (len(data) + 1)
        data = data[:at] + new.encode(errors="surrogateescape") + data[at + abs(cut) :]
    return data


def _changed_tensors(data, changes):
    tensors = safetensors.torch.load(data)
    for change in changes:
        name = sorted(tensors)[change["tensor"] % len(tensors)]
        tensor = tensors.pop(name).clone()
        if "fill" in change:
            tensor.view(-1)[:: change.get("every", 1)] = change["fill"]
        if "rows" in change:
            tensor = torch.atleast_1d(tensor)[: change["rows"]]
        if "shape" in change:
            tensor = tensor.reshape(change["shape"])
        if "dtype" in change:
            tensor = tensor.to(getattr(torch, change["dtype"]))
        tensors[change.get("name", name)] = tensor.contiguous()
    return safetensors.torch.save(tensors)


def as_bytes(value, known):
    match value:
        case str() if value in known:
            return known[value]
        case str():
            return value.encode(errors="surrogateescape")
        case {"$edit": inner, "splices": splices}:
            return spliced(as_bytes(inner, known), splices)
        case {"$pem": inner, "splices": splices}:
            first, *body, last = as_bytes(inner, known).splitlines(keepends=True)
            return first + base64.encodebytes(spliced(base64.b64decode(b"".join(body)), splices)) + last
        case {"$tensors": inner, "changes": changes}:
            return _changed_tensors(as_bytes(inner, known), changes)
        case {"$repeat": inner, "times": times}:
            once = as_bytes(inner, known)
            return once * min(times, LARGEST // max(len(once), 1))
        case {"$sha256": inner}:
            return sha256(as_bytes(inner, known))
    return json.dumps(resolved(value, known)).encode()


def resolved(value, known):
    """`value` with text in the place of each of the forms above."""
    match value:
        case dict() if any(key.startswith("$") for key in value):
            if not value.keys() & {"$edit", "$pem", "$tensors", "$repeat", "$sha256"} or len(value) > 2:
                raise ValueError("no such form")
            return as_bytes(value, known).decode(errors="replace")
        case dict():
            return {key: resolved(item, known) for key, item in value.items()}
        case list():
            return [resolved(item, known) for item in value]
        case str() if value in known:
            return known[value].decode(errors="replace")
    return value


def filled(message, values, known):
    """A protobuf message with these values set over its own."""

    def scalar(field, value):
        if field.type == FieldDescriptor.TYPE_BYTES:
            return as_bytes(value, known)
        if field.type == FieldDescriptor.TYPE_STRING:
            return as_bytes(value, known).decode(errors="replace")
        return value

    for name, value in values.items():
        field, held = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            held.update({key: as_bytes(item, known) for key, item in value.items()})
        elif field.message_type and field.is_repeated:
            for item in value:
                filled(held.add(), item, known)
        elif field.message_type:
            held.SetInParent()
            filled(held, value, known)
        elif field.is_repeated:
            held.extend(scalar(field, item) for item in value)
        else:
            setattr(message, name, scalar(field, value))
    return message
