"""The public interface equals its listings in tests/interface.

Each line of a listing is a promise to users, so lines may come but never go or change. After an
addition, run this file with UPDATE_INTERFACE=1. An indented line belongs to the line above it.
"""

import enum
import inspect
import os
import re
from pathlib import Path

import pytest
import rust_interface
import whaam
import whaam.backend
import whaam.popart
from c_programs import HEADER
from helpers import call

LISTINGS = Path(__file__).parent / "interface"
INDENT = "    "
MODULES = (whaam, whaam.schedule, whaam.backend)
# Users get these from whaam, and never construct them.
HANDED_OUT = (
    whaam.Builder,
    whaam.Model,
    whaam.Parameter,
    whaam.Reply,
    whaam.TensorInfo,
    whaam.schedule.Schedule,
)


def indented(lines):
    return [INDENT + line for line in lines]


def describe_call(name, function):
    """The required parameters, and then a line for each optional one, so that more can be added.

    Types are left out, since they may widen.
    """
    required = []
    optional = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        parameter = parameter.replace(annotation=parameter.empty)
        if parameter.default is parameter.empty:
            required.append(parameter)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            optional.append(f"keyword {parameter}")
        else:
            optional.append(f"argument {position}: {parameter}")
    return [f"{name}{inspect.Signature(required)}", *indented(optional)]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("whaam")


def public_members(cls):
    names = set(getattr(cls, "__members__", []))
    for base in cls.__mro__:
        if is_ours(base):
            names.update(vars(base), inspect.get_annotations(base))
    return sorted(name for name in names if not name.startswith("_"))


def describe(name, thing):
    if inspect.isroutine(thing):
        return describe_call(name, thing)
    return [name]


def describe_class(name, cls):
    if is_ours(cls.__init__) and not issubclass(cls, (enum.Enum, *HANDED_OUT)):
        lines = describe_call(f"class {name}", cls)
    else:
        lines = [f"class {name}"]
    for member in public_members(cls):
        lines += indented(describe(member, getattr(cls, member, None)))
    return lines


def list_modules(*modules):
    lines = []
    for module in modules:
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            if inspect.isclass(thing):
                lines += describe_class(f"{module.__name__}.{name}", thing)
            else:
                lines += describe(f"{module.__name__}.{name}", thing)
    return lines


# In a help page: a flag with its value, and all the text up to the next flag.
OPTION = re.compile(r"^ {2,6}((?:-\w, )?--\S+(?: <\S+)?)(.*?)(?=^ {2,6}-|\Z)", re.M | re.S)


def describe_option(flag, help_text):
    help_text = " ".join(help_text.split())
    defaults = re.findall(r"\[default: [^]]*\]", help_text)
    lines = [" ".join([flag, *defaults])]
    for values in re.findall(r"\[possible values: ([^]]*)\]", help_text):
        lines += indented(values.split(", "))
    return lines


def list_command():
    lines = []
    commands = call("-h").stdout.partition("Commands:")[2].partition("Options:")[0]
    for name in re.findall(r"^  (?!help)(\w+)", commands, re.M):
        page = call(name, "-h").stdout
        lines.append(re.search("Usage: (.*)", page)[1])
        for flag, help_text in OPTION.findall(page):
            lines += indented(describe_option(flag, help_text))
    return lines


def list_header():
    """Each declaration, with a line for each constant of an enum."""
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.S)
    text = text.partition('extern "C" {\n#endif')[2].partition("#ifdef")[0]
    lines = []
    for declaration in re.findall(r"[^;{]*(?:\{.*?\})?[^;{]*;", text, re.S):
        declaration = " ".join(declaration.split())
        if declaration.startswith("enum"):
            lines += re.findall(r"\w+ = \d+", declaration)
        else:
            lines.append(declaration)
    return lines


LISTERS = {
    "c": list_header,
    "rust": rust_interface.list_crate,
    "python": lambda: list_modules(*MODULES),
    "popart": lambda: list_modules(whaam.popart),
    "command": list_command,
}


def promises(lines):
    """Each line behind those that it belongs to, as in ``whaam train ... > --json``."""
    found = []
    owners = []
    for line in lines:
        text = line.lstrip()
        depth = (len(line) - len(text)) // len(INDENT)
        owners = [*owners[:depth], text]
        found.append(" > ".join(owners))
    return found


def check_listing(path, lines, update):
    listed = path.read_text().splitlines()
    kept = set(promises(lines))
    broken = [promise for promise in promises(listed) if promise not in kept]
    if broken:
        heading = f"These lines of {path.name} are gone or changed, which may break a caller:"
        advice = "Restore them in the code. Only an unreleased line may be deleted, and by hand."
        pytest.fail("\n".join([heading, *indented(broken), advice]), pytrace=False)
    if update:
        path.write_text("".join(f"{line}\n" for line in lines))
    else:
        assert lines == listed, "The interface grew. List it by running with UPDATE_INTERFACE=1."


@pytest.mark.parametrize("name", LISTERS)
def test_the_interface_is_as_listed(name):
    update = bool(os.environ.get("UPDATE_INTERFACE"))
    check_listing(LISTINGS / f"{name}.txt", LISTERS[name](), update)


def test_an_update_adds_lines_and_never_drops_one(tmp_path):
    path = tmp_path / "listing.txt"
    path.write_text("train\n    --json\n")
    grown = ["train", "    --json", "run", "    --json"]
    with pytest.raises(AssertionError, match="UPDATE_INTERFACE=1"):
        check_listing(path, grown, update=False)
    check_listing(path, grown, update=True)
    with pytest.raises(pytest.fail.Exception, match="run > --json"):
        check_listing(path, grown[:-1], update=True)
    assert path.read_text().splitlines() == grown


def test_each_public_python_item_has_a_docstring():
    things = {}
    for module in MODULES:
        for name in module.__all__:
            thing = getattr(module, name)
            things[f"{module.__name__}.{name}"] = thing
            if inspect.isclass(thing):
                for member in public_members(thing):
                    things[f"{module.__name__}.{name}.{member}"] = getattr(thing, member, None)
    undocumented = []
    for name, thing in things.items():
        can_have_docstring = callable(thing) or isinstance(thing, property)
        if can_have_docstring and not inspect.getdoc(thing):
            undocumented.append(name)
    assert undocumented == []


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
def test_completions_know_the_options(shell):
    assert "lora-targets" in call("completions", shell).stdout
