"""Asks the installed SGLang whether it has a name or a signature, without changing it.

A need is text, with its module given below `sglang.srt`:

    managers.scheduler:Scheduler.waiting_queue                      a name, or an attribute of the class's instances
    managers.scheduler:Scheduler.flush_cache(self, empty_cache=)    it can be called so; `=` marks a keyword
    managers.scheduler:Scheduler.process_batch_result(self, ...)    it starts so, and may need more
    entrypoints.http_server:ready() async                           and it is a coroutine function
    managers.scheduler:Scheduler.chunked_req settable               and it can be assigned
    runtime_context:get_parallel().tp_size                          an attribute of what the function returns
"""

import dis
import functools
import importlib
import inspect
import re
from types import ModuleType
from typing import Any

_NEED = re.compile(
    r"(?P<module>[\w.]*):(?P<path>(?:\w+(?:\(\))?\.)*\w+)(?:\((?P<arguments>.*)\))?(?: async| settable)?"
)


def dotted(need: str) -> str:
    """The name as Python spells it, without a signature."""
    module, path, _ = _parse(need)
    return f"{module}.{path}"


def find(need: str) -> Any:
    module, path, _ = _parse(need)
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def problem(need: str, *, exact: bool = False) -> str | None:
    """Why SGLang does not meet the need, or None if it does. With `exact`, a further parameter is a problem too."""
    module, path, arguments = _parse(need)
    found: Any = _imported(module)
    if isinstance(found, Exception):
        return f"cannot be imported ({type(found).__name__}: {found})"
    for name in path.split("."):
        try:
            found = getattr(found, name[:-2])() if name.endswith("()") else getattr(found, name)
        except AttributeError:
            is_field = arguments is None and isinstance(found, type) and _is_on_instances(found, name)
            return None if is_field else "is missing"
        except (AssertionError, RuntimeError, ValueError):
            return None  # SGLang knows the name, and has no value for it this early.
    if need.endswith(" settable") and isinstance(found, property) and found.fset is None:
        return "cannot be assigned"
    if arguments is not None and not _has_signature(found):
        return "is not a function"
    if need.endswith(" async") and not inspect.iscoroutinefunction(inspect.unwrap(found)):
        return "is not async"
    if arguments is None or _accepts(inspect.signature(found), arguments.split(", ") if arguments else [], exact):
        return None
    return f"takes ({', '.join(inspect.signature(found).parameters)}); expected ({arguments})"


def has(need: str) -> bool:
    return problem(need) is None


def _parse(need: str) -> tuple[str, str, str | None]:
    parts = _NEED.fullmatch(need)
    assert parts, need
    return f"sglang.srt.{parts['module']}".rstrip("."), parts["path"], parts["arguments"]


@functools.cache
def _imported(module: str) -> ModuleType | Exception:
    try:
        return importlib.import_module(module)
    except Exception as error:  # Importing runs code, which can raise anything.
        return error


def _has_signature(value: Any) -> bool:
    try:
        inspect.signature(value)
    except (TypeError, ValueError):
        return False
    return True


def _accepts(signature: inspect.Signature, arguments: list[str], exact: bool) -> bool:
    positional = [name for name in arguments if name.isidentifier()]
    keywords = {name[:-1]: None for name in arguments if name.endswith("=")}
    bind = signature.bind_partial if "..." in arguments else signature.bind
    try:
        bind(*positional, **keywords)
    except TypeError:
        return False
    # The names show whether the parameters are still in the same order.
    named = [each.name for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    in_order = all(ours == theirs for ours, theirs in zip(positional, named, strict=False))
    return in_order and not (exact and len(signature.parameters) > len(arguments))


def _is_on_instances(owner: type, name: str) -> bool:
    """Whether the class declares the attribute, or one of its methods assigns it."""
    members = [vars(base) for base in owner.__mro__]
    if any(name in each.get("__annotations__", ()) for each in members):
        return True
    methods = (inspect.unwrap(member) for each in members for member in each.values() if inspect.isfunction(member))
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for method in methods
        if name in method.__code__.co_names
        for step in dis.get_instructions(method)
    )
