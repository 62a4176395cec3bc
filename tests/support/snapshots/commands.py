"""The interface of the `voxmake` command."""

from typing import Literal, get_args, get_origin

from typer.main import get_command
from voxmake.cli.app import app


def describe_commands():
    """Map each command to one string for each positional argument, flag and choice of a flag's value."""
    return {name: _describe_parameters(command) for name, command in get_command(app).commands.items()}


def _describe_parameters(command):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    descriptions = [
        f"argument {index}..." if argument.nargs == -1 else f"argument {index}"
        for index, argument in enumerate(arguments, start=1)
    ]
    for option in command.params:
        if option.param_type_name == "option":
            values = [""] if option.is_flag else _list_choices(option)
            repetition = "..." if option.multiple else ""
            flags = (*option.opts, *option.secondary_opts)
            descriptions += [f"{flag} {value}{repetition}".strip() for flag in flags for value in values]
    return descriptions


def _list_choices(option):
    annotation = option.type_descriptor.annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ["VALUE"]
