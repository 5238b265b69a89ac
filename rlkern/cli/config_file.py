"""Reads a YAML file of options. It builds no object: each value is read as its field's type.

YAML's own guesses would make `1e-5` text, `no` false and `007` a number.
"""

from dataclasses import fields
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import yaml

from rlkern.cli.arguments import kind_of
from rlkern.options import InputError, did_you_mean

_NULL = "tag:yaml.org,2002:null"
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a mapping, such as {enable_thinking: false}",
    str: "text, in quotes if it holds brackets or a colon",
}


def _value(place: str, name: str, hint: Any, node: yaml.Node) -> Any:
    kind = kind_of(hint)
    problem = f"{place}: {name} must be {_WANTED.get(kind, _WANTED[str])}"
    if get_origin(hint) is tuple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node] * (node.tag != _NULL)
        return tuple(_value(place, name, kind, item) for item in items)
    if kind is dict and isinstance(node, yaml.MappingNode):
        try:  # its values have no declared types
            return yaml.SafeLoader("").construct_document(node)
        except yaml.YAMLError:
            raise InputError(f"{problem}, with plain values") from None
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{problem}, not a {node.id}")  # type: ignore[attr-defined]
    if node.tag not in {*yaml.SafeLoader.yaml_constructors, "tag:yaml.org,2002:value"}:
        raise InputError(f"{problem}, not the tag {node.tag}")
    if node.tag == _NULL:
        if NoneType in get_args(hint):
            return None
        raise InputError(f"{problem}, but has no value")
    try:
        return yaml.SafeLoader.bool_values[node.value.lower()] if kind is bool else kind(node.value)
    except (KeyError, ValueError):
        raise InputError(f"{problem}, not {node.value[:60]!r}") from None


def read_config(path: str, config: Any) -> dict[str, Any]:
    """The fields of the dataclass `config` that the file sets."""
    try:
        with open(path, "rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"--config {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines like `max_steps: 100`")
    hints, given = get_type_hints(config), {}
    known = [field.name for field in fields(config)]
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{place}: a key must be the name of an option")
        name = key.value.replace("-", "_")
        if name not in known:
            raise InputError(f"{place}: {key.value!r} is not a setting{did_you_mean(name, known)}")
        if name in given:
            raise InputError(f"{place}: {name} is set twice")
        given[name] = _value(place, name, hints[name], node)
    return given
