"""Describes the Python interface, commands and settings of whichever liveweights this process imports.

Arguments: the released checkout, whose source and docs say which import paths are public, and a JSON file to write.
The description is two sets of lines: what is `offered`, which may only grow, and what is `required` of a caller.
"""

import ast
import dataclasses
import importlib.util
import inspect
import json
import pkgutil
import re
import sys
import textwrap
import typing
from pathlib import Path

import msgspec
import typer.main

import liveweights
from tests.release.facts import schema_facts

PACKAGES = ("liveweights", "liveweights.store", "liveweights.fleet")
NAMED_IN_PROSE = ["liveweights.trainer.survey.Replicated"]
SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__")


def public_paths(released):
    source, paths = released / "python", set(NAMED_IN_PROSE)
    for package in PACKAGES:
        exported = _definitions(source / package.replace(".", "/") / "__init__.py")["__all__"]
        paths |= {f"{package}.{name}" for name in ast.literal_eval(exported.value)}
    for file in source.glob("liveweights/adapters/*.py"):
        paths |= {f"liveweights.adapters.{file.stem}.{name}" for name in _definitions(file) if name[0] != "_"}
    for file in (released / "README.md", *released.glob("docs/*.md"), *released.glob("examples/*.py")):
        text = file.read_text()
        paths |= set(re.findall(r"`(liveweights(?:\.\w+)+)", text))
        for module, names in re.findall(r"from (liveweights[\w.]*) import ([\w, ]+)", text):
            paths |= {f"{module}.{name.strip()}" for name in names.split(",")}
    return sorted(paths)


def _definitions(file):
    found = {}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Assign) and not ast.unparse(node.value).startswith("TypeVar("):
            found |= {target.id: node for target in node.targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[node.name] = node
    return found


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "liveweights"


class Surface:
    """Lines are named by how a program reaches a thing, as `Publisher.level().behind`, so a class may be renamed."""

    def __init__(self):
        self.offered, self.required, self._inside = set(), set(), set()

    def add(self, path, thing):
        self.offered.add(path)
        if inspect.isclass(thing) and _is_ours(thing):
            self._add_class(path, thing)
        elif inspect.isroutine(thing):
            self._add_parameters(path, thing)
            self._add_result(f"{path}()", _hints(thing).get("return"))

    def _add_class(self, path, cls):
        self._add_parameters(path, cls)
        self._add_fields(path, cls)
        if issubclass(cls, Exception):
            self.offered |= {f"{path} is a {base.__name__}" for base in cls.__mro__}
        for name in {name for base in filter(_is_ours, cls.__mro__) for name in vars(base)} - {"__init__"}:
            if name[0] != "_" or name in SPECIAL_METHODS:
                self.add(f"{path}.{name}", getattr(cls, name))

    def _add_parameters(self, path, function):
        if inspect.iscoroutinefunction(function):
            self.offered.add(f"{path} is awaited")
        else:
            self.offered.add(f"{path} is called")
        hints = _hints(function.__init__ if inspect.isclass(function) else function)
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            name, kind, default = parameter.name, parameter.kind, parameter.default
            if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.offered.add(f"{path} takes {kind.description} arguments")
                continue
            self.offered.add(f"{path} takes {name}")
            if kind is not parameter.KEYWORD_ONLY:
                self.offered.add(f"{path} takes {name} in position {position}")
            if default is parameter.empty:
                self.required.add(f"{path} needs {name}")
            else:
                self.offered.add(f"{path} has the default {name}={_plain(default)}")
            self.offered |= {f"{path} takes {name}={choice}" for choice in _choices(hints.get(name))}

    def _add_fields(self, path, cls):
        hints = _hints(cls)
        for base in filter(_is_ours, cls.__mro__):
            hints |= {name: _hints(each.fget).get("return") for name, each in vars(base).items() if _is_property(each)}
            hints = dict.fromkeys(_attributes(base)) | hints
        for name, hint in hints.items():
            if name[0] != "_":
                self.offered.add(f"{path}.{name}")
                self._add_result(f"{path}.{name}", hint)

    def _add_result(self, path, hint):
        """The fields of the records in a result, through lists, mappings, unions and futures."""
        for argument in typing.get_args(hint):
            self._add_result(path, argument)
        if inspect.isclass(hint) and _is_ours(hint) and _is_record(hint) and hint not in self._inside:
            self._inside.add(hint)  # A record may hold others of its kind.
            self._add_fields(path, hint)
            self._inside.remove(hint)

    def add_command(self, path, command):
        self.offered.add(path)
        self.offered |= {f"{path} has {name}={value}" for name, value in command.context_settings.items()}
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            choices = _choices(_hints(command.callback).get(each.name)) if command.callback else ()
            for name in [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts:
                flag = f"{path} {name}"
                self.offered |= {flag, *(f"{flag} takes {choice}" for choice in choices)}
                if each.required:
                    self.required.add(f"{path} needs {name}")
                if each.default is not None:
                    self.offered.add(f"{flag} has the default {_plain(each.default)}")
                if each.envvar:
                    self.offered.add(f"{flag} is read from {each.envvar}")
                if each.multiple:
                    self.offered.add(f"{flag} can be repeated")
        for name, child in getattr(command, "commands", {}).items():
            self.add_command(f"{path} {name}", child)

    def add_settings(self):
        files = Path(liveweights.__file__).parent.rglob("*.py")
        self.offered |= {
            f"setting {name}" for file in files for name in re.findall(r'"(LIVEWEIGHTS_\w+)"', file.read_text())
        }
        module = next(filter(importlib.util.find_spec, ("liveweights.settings", "liveweights.server.settings")))
        _, schemas = msgspec.json.schema_components([pkgutil.resolve_name(f"{module}:Settings")])
        offered, required = schema_facts("setting", schemas["Settings"])
        self.offered |= offered
        self.required |= required

    def add_engine_methods(self):
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.plugins import load_plugins

        stock = set(dir(Engine))
        load_plugins()
        for name in set(dir(Engine)) - stock:
            self.add(f"Engine.{name}", getattr(Engine, name))


def _hints(thing):
    try:
        return typing.get_type_hints(thing)
    except NameError:  # It names a framework's type, which is imported only for the type checker.
        return dict(getattr(thing, "__annotations__", {}))


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for argument in typing.get_args(hint) for choice in _choices(argument)]


def _is_property(thing):
    return isinstance(thing, property)


def _is_record(cls):
    return dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct | tuple)


def _attributes(cls):
    """Those that the class's methods set on `self`."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def _plain(value):
    """A default as JSON, so that a string equals the member of a string enum."""
    return json.dumps(value, default=lambda other: getattr(other, "__name__", type(other).__name__))


def main(released, output):
    surface = Surface()
    for path in public_paths(Path(released)):
        try:
            thing = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            print(f"{path}: {error!r}")
        else:
            surface.add(path, thing)
    surface.add_command("$ liveweights", typer.main.get_command(pkgutil.resolve_name("liveweights.cli:app")))
    surface.add_settings()
    surface.add_engine_methods()
    Path(output).write_text(json.dumps([sorted(surface.offered), sorted(surface.required)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
