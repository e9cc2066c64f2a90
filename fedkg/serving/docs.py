"""`/docs`: the OpenAPI description as a page on which requests can be tried. It loads nothing else."""

import json
from collections.abc import Iterator
from typing import Any

from fedkg.reports.html import render_template
from fedkg.reports.section import Section

_LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "maxItems": "up to {} entries",
    "default": "default {}",
}


def docs_page(description: dict[str, Any]) -> str:
    operations = []
    meanings: dict[str, str] = {}
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            example = json.dumps(body["example"], indent=2) if body else ""
            operations.append(
                {"method": method.upper(), "path": path, "summary": operation["summary"], "example": example}
            )
            meanings |= {code: each["description"] for code, each in operation["responses"].items()}
    statuses = Section(title="Statuses", columns=["Status", "Meaning"], rows=sorted(meanings.items()))
    schemas = description["components"]["schemas"]
    # In the order in which the description first mentions them.
    text = json.dumps([description["paths"], schemas])
    names = sorted(schemas, key=lambda name: (name in ("Error", "Health"), text.find(f'/{name}"')))
    sections = [*(_fields(name, schemas[name]) for name in names), statuses]
    return render_template(
        "docs.html", title=description["info"]["title"], operations=operations, sections=sections
    )


def _fields(name: str, schema: dict[str, Any]) -> Section:
    required = schema.get("required", ())
    return Section(
        title=name,
        lead=[schema["description"].replace("`", "")] if "description" in schema else [],
        columns=["Field", "Type", "Notes"],
        rows=[
            [field, _type(each), " ".join(_notes(each, field in required))]
            for field, each in schema.get("properties", {}).items()
        ],
    )


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return str(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    return str(schema.get("format") or schema.get("type", "any"))


def _notes(schema: dict[str, Any], required: bool) -> Iterator[str]:
    limits = ["required"] * required + [
        wording.format(json.dumps(part[name]))
        for part in (*schema.get("anyOf", ()), schema)
        for name, wording in _LIMITS.items()
        if part.get(name) is not None
    ]
    if limits:
        yield f"{', '.join(limits).capitalize()}."
    if "description" in schema:
        yield schema["description"].replace("`", "")
