"""A tool's JSON in one fixed order, so that a client which shuffles its keys still sends the same prompt."""

from typing import Any

from kvstore_client.chat.request import Tool

_KEYWORDS = (
    *("$schema", "$id", "$ref", "type", "title", "description", "enum", "const", "default", "format", "pattern"),
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "minLength", "maxLength"),
    *("prefixItems", "items", "minItems", "maxItems", "anyOf", "oneOf", "allOf"),
    *("properties", "required", "additionalProperties"),
)
_RANKS = {keyword: rank for rank, keyword in enumerate(_KEYWORDS)}
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_DATA = frozenset({"enum", "const", "default", "examples"})


def _by_name(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _by_name(data[name]) for name in sorted(data)}
    return [_by_name(each) for each in data] if isinstance(data, list) else data


def required_names(schema: dict[str, Any]) -> list[str]:
    """Returns the properties that an object must have, in order."""
    required = schema.get("required")
    return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []


def properties_of(schema: Any) -> dict[str, Any]:
    """Returns the schemas of an object's properties: first in the order of `required`, then by name."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return {}
    return {name: properties[name] for name in (*required_names(schema), *sorted(properties)) if name in properties}


def ordered(schema: Any) -> Any:
    """Returns a schema with its keywords in their conventional order, and unknown ones after them by name."""
    if isinstance(schema, list):
        return [ordered(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword in sorted(schema, key=lambda each: (_RANKS.get(each, len(_RANKS)), each)):
        value = schema[keyword]
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            names = properties_of(schema) if keyword == "properties" else sorted(value)
            result[keyword] = {name: ordered(value[name]) for name in names}
        else:
            result[keyword] = _by_name(value) if keyword in _DATA else ordered(value)
    return result


def tool_json(tool: Tool, needs_description: bool = False) -> dict[str, Any]:
    """Returns a tool as chat templates take it."""
    function = {
        "name": tool.name,
        "description": tool.description or "" if needs_description else tool.description,
        "parameters": ordered(tool.parameters),
        "strict": tool.is_strict,
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def sole_type(schema: Any) -> str | None:
    """Returns the one type that a schema allows besides null, if there is just one."""
    if not isinstance(schema, dict):
        return None
    kinds, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    if kinds is None and isinstance(options, list):
        kinds = [sole_type(each) for each in options if each != {"type": "null"}]
    others = [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "null"]
    return others[0] if others and isinstance(others[0], str) and others.count(others[0]) == len(others) else None
