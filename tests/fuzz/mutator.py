"""Changes a case in a few places, mostly keeping each value's type so that the change gets far."""

import copy
import json
import random
from collections import defaultdict

WHOLE = [0, 1, -1, 2, 3, 200, 255, 1000, 65536, *(2**n + d for n in (31, 32, 53, 63, 64) for d in (-1, 0))]
REAL = [0.0, -0.0, 0.5, -1.0, 1e-9, 1e-45, 5e-324, 1e9, 1e19, 3e38, -3e38, 1e308, *map(float, ("inf", "nan"))]
TEXT = [
    *" \0\n\r\t'\"\\/,;.-:*%{[\u00e9\u0130\u0663\u00b2\u2028\ufeff\udcff\ud800\U0001f600",
    "",
    "..",
    "9" * 30,
]
ANY = [None, True, [], {}, [[]], 10**400, *WHOLE, *REAL, *TEXT]


def places(node, under=""):
    """Each value as (its container, its key there, the name of the field that it is in)."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        name = key if isinstance(key, str) else f"{under}[]"
        yield node, key, name
        yield from places(node[key], name)


class Mutator:
    def __init__(self, seeds, mutate_bytes):
        self._mutate_bytes = mutate_bytes
        self._seen = defaultdict(list)
        for container, key, name in places(seeds):
            self._seen[name].append(container[key])

    def __call__(self, data, most_bytes, seed):
        self._random = chance = random.Random(seed)
        holder = [json.loads(data or "{}")]
        for _ in range(chance.choice([1, 1, 1, 2, 2, 4])):
            found = list(places(holder))
            # Changing a whole branch mostly breaks the case's own form.
            weights = [1 if isinstance(within[key], dict | list) else 4 for within, key, _ in found]
            [(container, key, name)] = chance.choices(found, weights)
            container[key] = copy.deepcopy(self._changed(container[key], name))
        changed = json.dumps(holder[0]).encode()
        return changed if len(changed) <= most_bytes else data

    def _changed(self, value, name):
        chance = self._random
        other = chance.choice(self._seen[name] or ANY)
        if chance.random() < 0.25:
            return other if chance.random() < 0.7 else chance.choice(ANY)
        match value:
            case bool():
                return not value
            case int():
                near = value + chance.choice([chance.randint(-3, 3), chance.randint(-2000, 2000)])
                return chance.choice(
                    [chance.choice(WHOLE), near, chance.randrange(4 ** chance.randint(1, 7))]
                )
            case float():
                return chance.choice([chance.choice(REAL), value * chance.uniform(-2, 4)])
            case str():
                return self._changed_text(value)
            case list():
                at, more = chance.randint(0, len(value)), other if isinstance(other, list) else []
                new = chance.choice([[], *([item] for item in value + more)])
                return value[:at] + new + value[at + (chance.random() < 0.5) :]
            case dict() if value and isinstance(other, dict):
                key = chance.choice([*value, *other])
                return (
                    value | {key: other[key]}
                    if key not in value
                    else {k: value[k] for k in value if k != key}
                )
        return other

    def _changed_text(self, text):
        chance = self._random
        at = chance.randint(0, len(text))
        if text.startswith("$"):
            return {"$edit": text, "splices": [[chance.randrange(2000), 1, chance.choice(TEXT)]]}
        match chance.randrange(12):
            case 0 if len(text) < 50:
                return text * chance.choice([2, 70, 400])
            case 1 | 2 | 3:
                return text[:at] + chance.choice(TEXT) + text[at + chance.randrange(2) :]
        # libFuzzer knows the values that the code has compared this one with.
        data = text.replace("\ud800", "").encode(errors="surrogateescape")
        return self._mutate_bytes(data, len(data) + 20).decode(errors="surrogateescape")
