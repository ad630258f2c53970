"""Writes docs/api.md from the docstrings of the public names and of the records that they return."""

import dataclasses
import inspect
import re
import sys
import textwrap
import typing
from pathlib import Path

import jfqi

SECTION = re.compile(r"^(Args|Attributes|Returns):\n((?:    .*\n?)+)", re.MULTILINE)
EXAMPLE = re.compile(r"^>>> (?:.+\n?)+", re.MULTILINE)


def markdown(docstring):
    def section(match):
        body = textwrap.dedent(match[2])
        if match[1] == "Returns":
            return f"Returns: {body}"
        return re.sub(r"^([*\w]+): ", r"- `\1`: ", body, flags=re.MULTILINE).replace("\n    ", "\n  ")

    text = SECTION.sub(section, docstring.strip() + "\n")
    return EXAMPLE.sub(lambda match: f"```pycon\n{match[0]}```\n", text)


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature([p for p in parameters if p.name != "self"])))


def returned_records(function):
    annotation = inspect.signature(function).return_annotation
    if isinstance(annotation, str):
        annotation = getattr(sys.modules[function.__module__], annotation, None)
    return [kind for kind in typing.get_args(annotation) or [annotation] if dataclasses.is_dataclass(kind)]


def describe(name, value, call=True):
    built_directly = call and not getattr(value, "_is_protocol", False) and value is not jfqi.MDP
    yield f"### `{name}{signature(value) if built_directly else ''}`\n\n{markdown(inspect.getdoc(value))}"
    for attribute, member in vars(value).items() if inspect.isclass(value) else ():
        member = getattr(value, attribute) if isinstance(member, classmethod) else member
        is_method = inspect.isroutine(member) and callable(member)
        if (is_method or isinstance(member, property)) and member.__doc__ and not attribute.startswith("_"):
            heading = f"{name}.{attribute}{signature(member) if is_method else ''}"
            yield f"#### `{heading}`\n\n{markdown(inspect.getdoc(member))}"


def reference():
    parts, public, records = ["# API reference\n\nWritten from the docstrings by `python docs/write_api.py`.\n"], [], {}
    for module in [jfqi, *(m for m in map(jfqi.__dict__.get, jfqi.__all__) if inspect.ismodule(m))]:
        parts.append(f"## `{module.__name__}`\n\n{markdown(inspect.getdoc(module))}")
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                parts += describe(name, value)
                public.append(value)
                records |= {kind.__name__: kind for kind in returned_records(value)}
    parts.append("## Results\n\nFrozen records that the functions above return. Each is a pytree.\n")
    for name, kind in sorted(records.items()):
        parts += [] if kind in public else describe(name, kind, call=False)
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
