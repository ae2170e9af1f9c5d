"""The public interface equals its listing in tests/interface.

A line that goes or changes there may break a caller. After an addition, run this file with
UPDATE_INTERFACE=1.
"""

import enum
import html
import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import whaam
import whaam.backend
import whaam.popart
from helpers import call

LISTINGS = Path(__file__).parent / "interface"
# Users get these from whaam, and never construct them.
HANDED_OUT = (
    whaam.Builder,
    whaam.Model,
    whaam.Parameter,
    whaam.TensorInfo,
    whaam.schedule.Schedule,
)


def text_of(markup):
    text = html.unescape(re.sub("<[^>]*>", "", markup)).replace("]pub", "] pub")
    return re.sub(r"(?<=\() |, (?=\))", "", " ".join(text.split()))


def rust():
    """Rustdoc's pages hold what users see: with re-exported items, and without hidden ones."""
    cargo = {"cwd": LISTINGS, "env": os.environ | {"RUSTDOCFLAGS": "--deny warnings"}}
    subprocess.check_call(
        ["cargo", "doc", "--locked", "--no-deps", "--all-features", "-pwhaam"], **cargo
    )
    about = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    metadata = json.loads(subprocess.check_output(about, **cargo))
    package = next(own for own in metadata["packages"] if own["name"] == "whaam")
    yield from (f"feature {name}" for name in package["features"])
    folder = Path(metadata["target_directory"]) / "doc" / "whaam"
    pages = re.findall(r'<li><a href="([^"#]+)">', (folder / "all.html").read_text())
    for page in sorted(pages, key=lambda page: page.split(".")[1]):
        markup = (folder / page).read_text().partition('id="blanket-implementations-list"')[0]
        markup = re.sub(
            r'<summary class="hideme">.*?</summary>|<a href="#" class="tooltip".*?</a>', "", markup
        )
        yield text_of(re.search(r'<pre class="rust item-decl">(.*?)</pre>', markup, re.S)[1])
        for kind, header in re.findall(
            r'<section id="(\w+)[^>]*>.*?class="code-header">(.*?)</h\d>', markup, re.S
        ):
            line = text_of(header)
            is_promised = (
                kind == "impl"
                and " for " in line
                and not re.search(r"Freeze|Unpin|Unwind|Structural", line)
            )
            if is_promised or line.startswith("pub "):
                yield f"    {line}"


def signature(function):
    """Types are left out, since they may widen."""
    whole = inspect.signature(function)
    parameters = [own.replace(annotation=own.empty) for own in whole.parameters.values()]
    return str(whole.replace(parameters=parameters, return_annotation=whole.empty))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("whaam")


def members(kind):
    for own in filter(is_ours, kind.__mro__):
        yield from vars(own)
        yield from inspect.get_annotations(own)


def describe(name, thing):
    if inspect.isclass(thing):
        has_arguments = is_ours(thing.__init__) and not issubclass(thing, (enum.Enum, *HANDED_OUT))
        yield f"class {name}{signature(thing) if has_arguments else ''}"
        names = set(members(thing)) | set(getattr(thing, "__members__", []))
        for member in sorted(own for own in names if not own.startswith("_")):
            value = getattr(thing, member, None)
            yield f"    {member}{signature(value) if inspect.isroutine(value) else ''}"
    else:
        yield name + (signature(thing) if inspect.isroutine(thing) else "")


def listing_of(*modules):
    for module in modules:
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def python():
    return listing_of(whaam, whaam.schedule, whaam.backend)


def popart():
    return listing_of(whaam.popart)


def command():
    commands = call("-h").stdout.partition("Commands:")[2].partition("Options:")[0]
    for name in re.findall(r"^  (?!help)(\w+)", commands, re.M):
        page = call(name, "-h").stdout
        yield re.search("Usage: (.*)", page)[1]
        for flag, meaning in re.findall(
            r"^ {2,6}((?:-\w, )?--\S+(?: <\S+)?)(.*?)(?=^ {2,6}-|\Z)", page, re.M | re.S
        ):
            facts = re.findall(r"\[(?:default|possible values): [^]]*\]", " ".join(meaning.split()))
            yield " ".join([f"    {flag}", *facts])


@pytest.mark.parametrize("lines", [rust, python, popart, command])
def test_the_interface_is_as_listed(lines):
    path, found = LISTINGS / f"{lines.__name__}.txt", list(lines())
    if os.environ.get("UPDATE_INTERFACE"):
        path.write_text("".join(f"{line}\n" for line in found))
    assert found == path.read_text().splitlines()


def test_each_public_python_item_has_a_docstring():
    things = [
        getattr(own, name) for own in (whaam, whaam.schedule, whaam.backend) for name in own.__all__
    ]
    for kind in list(filter(inspect.isclass, things)):
        things += [getattr(kind, own, None) for own in members(kind) if not own.startswith("_")]
    documented = [own for own in things if callable(own) or isinstance(own, property)]
    assert [own for own in documented if not inspect.getdoc(own)] == []


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "powershell"])
def test_completions_know_the_options(shell):
    assert "lora-targets" in call("completions", shell).stdout
