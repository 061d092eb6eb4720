"""Describes the public surface of whichever prefect-hetero is imported, as JSON can hold it."""

import argparse
import inspect
import json
from importlib import import_module

from prefect import Flow, Task
from prefect.blocks.core import Block

from prefect_hetero.cli.arguments import build_parser

MODULES = ("prefect_hetero", "prefect_hetero.flows")
# Pickles, deployments, entry points and EC2's user data name these by their paths.
PATHS = (
    "_blocks",
    "cli:main",
    "clusters.ec2.boot",
    "flows.prediction:predict_flow",
    "flows.retraining:retrain_flow",
    "flows.sweep:sweep_flow",
    "flows.training:train_flow",
    "placement.calls:SchedulerLost",
    "report.placement:PlacementReport",
    "report.placement:TaskRow",
    "storage.hadoop.filesystem",
    "storage.hadoop.settings",
)


def surface():
    names = {
        f"{module}.{name}": _describe(getattr(import_module(module), name))
        for module in MODULES
        for name in import_module(module).__all__
    }
    return json.loads(json.dumps({"names": names, "commands": _command(build_parser())}))


def _describe(value):
    if isinstance(value, Task):
        return {"tags": sorted(value.tags), "name": value.name, **_describe(value.fn)}
    if isinstance(value, Flow):
        return {"name": value.name, **_describe(value.fn)}
    if inspect.isfunction(value) or inspect.ismethod(value):
        return {"parameters": _parameters(value)}
    return _class(value) if inspect.isclass(value) else {}


def _parameters(function):
    given = inspect.signature(function).parameters.values()
    return {
        each.name: {
            "kind": each.kind.name,
            "required": each.default is each.empty and "VAR" not in each.kind.name,
            **({} if each.kind is each.KEYWORD_ONLY else {"position": position}),
            **({} if each.default is each.empty else {"default": repr(each.default)}),
        }
        for position, each in enumerate(given)
        if not each.name.startswith("_")
    }


def _class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("prefect_hetero")]
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "model_"))}
    found = {
        "path": f"{kind.__module__}:{kind.__qualname__}",
        "bases": {base.__name__: True for base in kind.__mro__ if base not in ours},
        "attributes": {name: _describe(getattr(kind, name)) for name in sorted(names)},
    }
    if issubclass(kind, Block):
        return found | {"slug": kind.get_block_type_slug(), "parameters": _fields(kind)}
    if issubclass(kind, Exception):
        return found | {"bases": {base.__name__: True for base in kind.__mro__}}
    return found | {"parameters": _parameters(kind)}


def _fields(kind):
    return {
        name: {"required": True}
        if field.is_required()
        else {"required": False, "default": repr(field.get_default(call_default_factory=True))}
        for name, field in kind.model_fields.items()
    }


def _command(parser):
    found, position = {"parameters": {}}, 0
    # argparse has no public way to list a parser's arguments.
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found["commands"] = {name: _command(each) for name, each in action.choices.items()}
            continue
        described = {
            "kind": type(action).__name__,
            "nargs": action.nargs,
            "required": action.required,
            "default": repr(action.default),
            "choices": dict.fromkeys(map(str, action.choices or ()), True),
        }
        for flag in action.option_strings:
            found["parameters"][flag] = described
        if not action.option_strings:
            found["parameters"][f"argument {(position := position + 1)}"] = described
    return found


def breaks(released, now, where=""):
    """List what a program that was written against `released` would miss in `now`."""
    if not (isinstance(released, dict) and isinstance(now, dict)):
        return [f"{where} was {released!r}, and is {now!r}"] * (released != now)
    found = [f"{where}/{key} is gone" for key in released if key not in now]
    if where.endswith("/parameters"):
        new = now.keys() - released.keys()
        found += [f"{where}/{key} is new and required" for key in new if now[key]["required"]]
    for key in released.keys() & now.keys():
        found += breaks(released[key], now[key], f"{where}/{key}")
    return found
