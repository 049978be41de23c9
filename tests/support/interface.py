"""Describes the public interface as JSON data. Run as a script, it prints a release snapshot."""

import ast
import dataclasses
import inspect
import json
import sys
from pathlib import Path

import typer.main

import conformance
from conformance.cli.app import build_app
from conformance.export.lowering.provenance import Source, source_of
from conformance.results import Element, GatedModel, Line, OutputResult, Point, Shard, Threshold

_FUNCTIONS = [getattr(conformance, name) for name in ("case", "check", "gate", "run", "sweep")]
_CLASSES = [conformance.Case, conformance.Report, conformance.Result, Source]
_CLASSES += [Element, GatedModel, Line, OutputResult, Point, Shard, Threshold]


def describe_parameters(function):
    return {
        parameter.name: [
            parameter.kind.name,
            None if parameter.default is parameter.empty else repr(parameter.default),
        ]
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def parse_convert_jax_parameters():
    """Parse the parameters of `convert_jax` from its source, since this process has no JAX."""
    source = Path(conformance.__file__).with_name("formats") / "tfjs/convert_jax.py"
    definitions = ast.parse(source.read_text()).body
    (signature,) = (
        definition.args
        for definition in definitions
        if getattr(definition, "name", "") == "convert_jax"
    )
    descriptions = {argument.arg: ["POSITIONAL_OR_KEYWORD", None] for argument in signature.args}
    for argument, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True):
        descriptions[argument.arg] = ["KEYWORD_ONLY", default and ast.unparse(default)]
    return descriptions


def list_attributes(cls):
    fields = [field.name for field in dataclasses.fields(cls)]
    return fields + [name for name, value in vars(cls).items() if isinstance(value, property)]


def describe_options(command, path=""):
    option_specs = {
        f"{path} {name}".strip(): {
            "default": None if parameter.default is None else str(parameter.default),
            "is_required": parameter.required,
            "is_flag": getattr(parameter, "is_flag", False),
            "repeats": parameter.multiple or parameter.nargs == -1,
        }
        for parameter in command.params
        for name in parameter.opts
    }
    for name, subcommand in getattr(command, "commands", {}).items():
        option_specs |= {f"{path} {name}".strip(): {}} | describe_options(
            subcommand, f"{path} {name}"
        )
    return option_specs


def describe_interface():
    functions = {
        function.__name__: describe_parameters(function)
        for function in (*_FUNCTIONS, source_of, conformance.Case)
    }
    return {
        "functions": functions | {"convert_jax": parse_convert_jax_parameters()},
        "classes": {cls.__name__: list_attributes(cls) for cls in _CLASSES},
        "options": describe_options(typer.main.get_command(build_app([]))),
    }


if __name__ == "__main__":
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        for section, entries in describe_interface().items()
    )
    sys.stdout.write("{" + "\n},\n".join(sections) + "\n}}\n")
