"""The API's parameters and answers, and the OpenAPI description that follows from them."""

from functools import cache
from typing import Any

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from fabricscope.analytics.incidents.desk import STATES
from fabricscope.analytics.incidents.handling import HandledIncident
from fabricscope.model.incident import Kind, Severity
from fabricscope.model.settings import Settings

INCIDENTS, DESCRIPTION = "/api/v1/incidents", "/api/v1/openapi.json"
_SCHEMAS = "#/components/schemas/"
_FAILURES = {
    "401": "The token is missing or wrong.",
    "403": "The request came from beyond loopback, and no token is configured.",
    "503": "The store cannot be read.",
}


class ListQuery(Settings):
    state: str | None = Field(None, description=f"One of {', '.join(STATES)}.")
    severity: Severity | None = None
    """The lowest."""
    kind: Kind | None = None
    """Such as pause_storm."""
    job: str | None = Field(None, min_length=1)
    """A job that it hit, or that is its root."""
    device: str | None = Field(None, min_length=1)
    """A switch, NIC or server that is its root or a victim."""
    since: str | None = Field(None, min_length=1, max_length=40)
    """Leaves out what ended earlier: an ISO time, nanoseconds, or a time before the newest data. By default 24h."""
    limit: int = Field(100, ge=1, le=1000)
    """Incidents on one page."""
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,18}\.[0-9]{1,40}\.[0-9]{1,18}$")
    """As `next` has it."""


class IncidentPage(BaseModel):
    incidents: list[HandledIncident] = Field(description="Open ones first, and then the most harmful.")
    total: int = Field(description="On all pages.")
    next: str | None = Field(description="The path and query of the next page.")


class Failure(BaseModel):
    error: str


@cache
def openapi() -> dict[str, Any]:
    answers = [(model, "serialization") for model in (IncidentPage, Failure)]
    schemas = models_json_schema(answers, ref_template=_SCHEMAS + "{model}")[1]["$defs"]  # type: ignore[arg-type]
    filters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": _when_given(schema)}
        for name, schema in ListQuery.model_json_schema()["properties"].items()
    ]
    an_id = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
    listing = _get("listIncidents", "Open and recent incidents", filters, IncidentPage, {"400": "A wrong parameter."})
    showing = _get("getIncident", "One incident", an_id, HandledIncident, {"404": "There is no such incident."})
    return {
        "openapi": "3.1.0",
        "info": {"title": "fabricscope", "version": "1", "description": "Read-only. Times are Unix nanoseconds."},
        "paths": {INCIDENTS: listing, INCIDENTS + "/{id}": showing},
        "security": [{"token": []}, {}],
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _when_given(schema: dict[str, Any]) -> dict[str, Any]:
    """A query has no null: the parameter is left out."""
    given: dict[str, Any] = schema.get("anyOf", [schema])[0]
    return given


def _get(
    name: str, summary: str, parameters: list[dict[str, Any]], answer: type[BaseModel], failures: dict[str, str]
) -> dict[str, Any]:
    def response(text: str, model: type[BaseModel]) -> dict[str, Any]:
        return {"description": text, "content": {"application/json": {"schema": {"$ref": _SCHEMAS + model.__name__}}}}

    responses = {code: response(text, Failure) for code, text in (failures | _FAILURES).items()}
    operation = {"operationId": name, "summary": summary, "parameters": parameters}
    return {"get": operation | {"responses": {"200": response(summary, answer), **responses}}}
