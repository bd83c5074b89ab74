"""An interface as two sets of lines, what it offers and what it requires, and how two such descriptions compare."""

import json


def schema_facts(path, schema):
    offered, required = {path}, {f"{path} needs {name}" for name in schema.get("required", ())}
    offered |= {f"{path} takes {json.dumps(value)}" for value in schema.get("enum", ())}
    if "type" in schema:
        offered.add(f"{path} takes the type {schema['type']}")
    if "default" in schema:
        offered.add(f"{path} has the default {json.dumps(schema['default'])}")
    parts = [(f"{path}.{name}", part) for name, part in schema.get("properties", {}).items()]
    for part in schema.get("anyOf", []) + schema.get("oneOf", []):
        tag = part.get("properties", {}).get("type", {}).get("enum", "")
        parts.append((f"{path}{tag}", part))
    for part in parts:
        more_offered, more_required = schema_facts(*part)
        offered |= more_offered
        required |= more_required
    return offered, required


def reply_facts(path, value):
    """Each field that has a value, with the value's type."""
    if isinstance(value, dict):
        return {path}.union(*(reply_facts(f"{path}.{name}", part) for name, part in value.items()))
    if isinstance(value, list):
        return {path}.union(*(reply_facts(f"{path}[]", part) for part in value))
    return {path} if value is None else {path, f"{path} is {type(value).__name__}"}


def breaks(released, today):
    """What a program that was written for the release could trip over. Each argument is (offered, required)."""
    (offered, required), (offered_today, required_today) = (map(set, each) for each in (released, today))
    gone = [f"gone: {line}" for line in sorted(offered - offered_today)]
    new = [f"new: {line}" for line in sorted(required_today - required) if line.partition(" needs ")[0] in offered]
    return gone + new
