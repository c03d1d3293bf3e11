"""The base of everything that users configure, with errors that name the key."""

import difflib
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from fabricscope.model.errors import InputError
from fabricscope.model.units import parse_duration

Model = TypeVar("Model", bound=BaseModel)


def _nanoseconds(value: Any) -> int:
    try:
        return parse_duration(str(value))
    except InputError as error:
        raise ValueError(str(error)) from None


# Nanoseconds once validated. Input needs a unit, since a bare 5 could mean anything.
Duration = Annotated[int, BeforeValidator(_nanoseconds), PlainSerializer(lambda ns: f"{ns}ns", return_type=str)]


class Settings(BaseModel):
    """Immutable, and strict about keys, so that a misspelling is an error and not a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def validate(model: type[Model], data: Any, source: str) -> Model:
    """`data` as a `model`, or an error with one line for each wrong key in `source`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        lines = [f"{source}: {_explain(model, problem)}" for problem in error.errors(include_input=False)]
        raise InputError("\n".join(lines)) from None


def parse_yaml(text: str, source: str) -> Any:
    """The document in `text`; an empty one is an empty mapping."""
    try:
        document = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None
    return {} if document is None else document


def _explain(model: type[BaseModel], problem: Any) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(problem["loc"][-1]), _every_key(model), n=1)
        hint = f"; did you mean {close[0]}?" if close and close[0] != problem["loc"][-1] else ""
        return f"{key}: unknown key{hint}"
    if problem["type"] == "model_type":
        return f"{key or 'the top level'}: expected keys and values"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else str(message)


def _every_key(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema(mode="serialization")
    return {key for part in (schema, *schema.get("$defs", {}).values()) for key in part.get("properties", ())}
