"""The bodies that every task's server has, and its OpenAPI 3.1 description."""

from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import models_json_schema

from fedkg.service.settings import Settings
from fedkg.serving.access import MAX_BODY_BYTES
from fedkg.task.base import Endpoint, Task
from fedkg.task.model import Model

MAX_BATCH = 1000
VERSION_HEADER = "Model-Version"
_ERRORS = {
    401: "The token is missing or wrong.",
    411: "The body came in chunks. Send a Content-Length.",
    413: f"The body is over {MAX_BODY_BYTES >> 20} MiB.",
    422: "The request is not valid. The detail names the field and the cause.",
    500: "The server failed. Its log has the cause.",
    503: "There is no model yet, or the histories that are needed cannot be read. Try again later.",
}


class Error(Settings):
    detail: str = Field(description="The cause, in words.")


class Health(Settings):
    version: int = Field(description="The version of the model in use.")


@cache
def batch_types(request: Any, response: Any) -> tuple[type[BaseModel], type[BaseModel]]:
    requests = Field(min_length=1, max_length=MAX_BATCH)
    responses = Field(description="One for each request, in their order.")
    return (
        create_model("BatchRequest", __base__=Settings, requests=(list[request], requests)),
        create_model("BatchResponse", __base__=Settings, responses=(list[response], responses)),
    )


def describe(task: Task, model: Model | None) -> dict[str, Any]:
    """With a model, the examples name its columns, and can be sent as they are."""
    endpoint: Endpoint = task.endpoint()
    batch = batch_types(endpoint.request, endpoint.response)
    types = (endpoint.request, endpoint.response, *batch, Error, Health)
    found, schemas = models_json_schema(
        [(each, "validation") for each in types], ref_template="#/components/schemas/{model}"
    )

    def body(kind: type[BaseModel], **more: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": found[kind, "validation"], **more}}}

    def operation(name: str, summary: str, answer: dict[str, Any], *errors: int) -> dict[str, Any]:
        failures = {str(code): {"description": _ERRORS[code], **body(Error)} for code in sorted(errors)}
        responses = {"200": {"description": "The answer.", **answer}, **failures}
        return {"operationId": name, "summary": summary, "responses": responses}

    def post(name: str, summary: str, request: Any, response: Any, example: Any) -> dict[str, Any]:
        meaning = "The version of the model that answered."
        header = {"description": meaning, "required": True, "schema": {"type": "integer"}}
        described = operation(name, summary, body(response) | {"headers": {VERSION_HEADER: header}}, *_ERRORS)
        return {"post": {"requestBody": {"required": True, **body(request, example=example)}} | described}

    name, example = endpoint.route.strip("/").replace("/", "_"), endpoint.example(model)
    many = (
        f"Up to {MAX_BATCH:,} requests, all answered by one version of the model. One bad request fails all."
    )
    health = operation("health", "Whether the server can answer.", body(Health), 500, 503)
    text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"fedkg {task.name}", "version": version("fedkg")},
        "security": [{"token": []}],
        "paths": {
            endpoint.route: post(name, endpoint.summary, endpoint.request, endpoint.response, example),
            f"{endpoint.route}/batch": post(f"{name}_batch", many, *batch, {"requests": [example] * 2}),
            "/health": {"get": health | {"security": []}},
            "/metrics": {"get": operation("metrics", "Metrics for Prometheus.", text, 401, 500)},
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
