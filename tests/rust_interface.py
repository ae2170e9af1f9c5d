"""Lists the public interface of the crate ``whaam``, with all of its optional features.

rustdoc describes a crate in JSON, and the public-api crate (run by interface/lister) turns that
into one line for each item. It sees one crate at a time, so of a type that whaam re-exports it
says only ``pub use whaam::DType``. Such a type's lines are taken from the crate that defines it.
"""

import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
LISTER = ROOT / "tests" / "interface" / "lister"
# The crates from which whaam re-exports.
INNER_CRATES = ["whaam-edit", "whaam-ir", "whaam-train"]
# The compiler implements these by itself. Of such traits whaam promises only Send and Sync.
UNPROMISED = re.compile(r"impl.*\b(Freeze|(Unsafe)?Unpin|(Ref)?UnwindSafe|Structural\w+) for ")
TRAIT_IMPL = re.compile(r"impl\b.* for ")
# The modules before a type, whose name starts with a capital (or is half's f16 or bf16).
PATH = re.compile(r"\b(?P<crate>[a-z_][a-z0-9_]*)::(?:[a-z_][a-z0-9_]*::)*(?=[A-Z]|b?f16\b)")
# How public-api shows a tuple struct whose fields are all private: `pub struct Loss(_, _)`.
PRIVATE_FIELDS = re.compile(r"\(_(, _)*\)$")


def cargo(*arguments, **variables):
    environment = os.environ | variables
    return subprocess.check_output(["cargo", *arguments], cwd=ROOT, env=environment, text=True)


def shorten_paths(declaration):
    """Drops the modules from each path, as they are mostly private and may move.

    ``whaam_ir::dtype::DType`` becomes ``whaam::DType``, and ``core::option::Option`` ``Option``.
    """

    def prefix(path):
        if path["crate"].startswith("whaam"):
            return "whaam::"
        if path["crate"] in ("core", "alloc", "std"):
            return ""
        return path["crate"] + "::"

    return PATH.sub(prefix, declaration)


class Crate:
    """One crate's public items as a tree, by rustdoc's ids."""

    def __init__(self, name, target):
        path = target / "doc" / f"{name.replace('-', '_')}.json"
        self.rustdoc = json.loads(path.read_text())
        self.declarations = {}
        self.children = defaultdict(list)
        lister = ["--manifest-path", LISTER / "Cargo.toml", "--target-dir", target]
        for line in cargo("run", "--quiet", "--locked", *lister, "--", path).splitlines():
            item, parent, declaration = line.split("\t")
            self.declarations.setdefault(item, shorten_paths(declaration))
            self.children[parent].append(item)

    def members_of(self, item):
        """The declarations of the item's fields, variants, impls and methods."""
        members = set()
        is_trait_impl = TRAIT_IMPL.match(self.declarations[item])
        for child in self.children[item]:
            declaration = self.declarations[child]
            if UNPROMISED.match(declaration):
                continue
            # A trait fixes the declarations in its impls, but for the associated types.
            if is_trait_impl and not declaration.startswith("pub type "):
                continue
            members.add(declaration)
            members |= self.members_of(child)
        return members

    def lines_of(self, item):
        # Sorted, so that a method may move to another impl block.
        members = [f"    {member}" for member in sorted(self.members_of(item))]
        return [PRIVATE_FIELDS.sub("", self.declarations[item]), *members]

    def origin_of(self, reexport):
        """Where a re-exported item is defined, such as ``["whaam_ir", "dtype", "DType"]``."""
        item = self.rustdoc["index"][reexport]["inner"]["use"]["id"]
        return self.rustdoc["paths"][str(item)]["path"]

    def item_at(self, path):
        for item, summary in self.rustdoc["paths"].items():
            if summary["path"] == path and item in self.declarations:
                return item
        return None


def lines_of_reexport(origin, inner_crates):
    for crate in inner_crates:
        item = crate.item_at(origin)
        if item is not None:
            return crate.lines_of(item)
    raise LookupError(f"whaam re-exports {'::'.join(origin)}: add its crate to INNER_CRATES")


def list_crate():
    # With whaam-python, the dependencies have the features that Clippy has checked them with.
    packages = [f"--package={name}" for name in ["whaam", "whaam-python", *INNER_CRATES]]
    cargo(
        *["doc", "--locked", "--no-deps", "--all-features", *packages],
        RUSTDOC=str(LISTER / "rustdoc"),
        RUSTDOCFLAGS="--deny warnings -Z unstable-options --output-format json",
    )
    metadata = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))
    target = Path(metadata["target_directory"])
    whaam = Crate("whaam", target)
    inner_crates = [Crate(name, target) for name in INNER_CRATES]

    package = next(package for package in metadata["packages"] if package["name"] == "whaam")
    lines = [f"feature {name}" for name in sorted(package["features"])]
    items = []
    for item in whaam.children[str(whaam.rustdoc["root"])]:
        if whaam.declarations[item].startswith("pub use "):
            items.append(lines_of_reexport(whaam.origin_of(item), inner_crates))
        else:
            items.append(whaam.lines_of(item))
    # Sorted by name, so that a type may move to another crate.
    items.sort(key=lambda item_lines: item_lines[0].partition("whaam::")[2])
    for item_lines in items:
        lines += item_lines
    return lines
