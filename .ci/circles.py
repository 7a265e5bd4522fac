#!/usr/bin/env python3
"""Fails if the modules of a Rust crate import each other in a circle.

    .ci/circles.py [SRC...]    the crates with these source folders, or all of the repository's

Two files must not depend on each other, however indirectly, and neither must two folders side by side. A name that is
re-exported counts for the file that defines it. Tests may import anything.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

Module = tuple[str, ...]
# For each module, those that it imports, each with one path by which it does.
Graph = dict[Module, dict[Module, str]]

NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
# rustfmt ends a module at the indentation at which it began.
TESTS = re.compile(
    r"^( *)#\[cfg\(test\)\]\s*(?:pub\S* )?(?:mod \w+ \{.*?^\1\}|(?:mod|use) [^;]*;)", re.DOTALL | re.MULTILINE
)
USE = re.compile(r"(\bpub(?:\([^)]*\))? )?\buse ([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
INNERMOST_LIST = re.compile(r"([\w:]*)\{([^{}]*)\}")


def leaves(tree: str) -> Iterator[tuple[str, Module]]:
    """Gives the name and the path of each thing that a `use` brings in."""
    tree = re.sub(r"\s+", "", tree.replace(" as ", "@"))
    while "{" in tree:
        tree = INNERMOST_LIST.sub(lambda found: ",".join(found[1] + leaf for leaf in found[2].split(",") if leaf), tree)
    for leaf in tree.split(","):
        text, _, alias = leaf.partition("@")
        path = tuple(text.removesuffix("::self").split("::"))
        yield alias or path[-1], path


class Crate:
    def __init__(self, folder: Path) -> None:
        # What each module's `use` lines call things, and the paths that it depends on.
        self.names: dict[Module, dict[str, Module]] = {}
        self.paths: dict[Module, list[Module]] = {}
        self.read((), folder / "lib.rs", folder)

    def read(self, module: Module, file: Path, folder: Path) -> None:
        code = TESTS.sub("", NOT_CODE.sub("", file.read_text()))
        body = USE.sub("", code)
        self.names[module], self.paths[module] = {}, [tuple(path.split("::")) for path in PATH.findall(body)]
        for is_export, tree in USE.findall(code):
            for name, path in leaves(tree):
                self.names[module][name] = path
                if not is_export or re.search(rf"\b{re.escape(name)}\b", body):
                    self.paths[module].append(path)
        # By the files and not by `mod` lines, which a macro may write.
        for child in sorted([*folder.glob("*.rs"), *folder.glob("*/mod.rs")]):
            name = child.parent.name if child.name == "mod.rs" else child.stem
            is_declared = re.search(rf"\b{name}\b", body) and child != file
            if is_declared and (child.name != "mod.rs" or child.parent != folder):
                self.read((*module, name), child, folder / name)

    def home(self, module: Module, path: Module, seen: tuple[Module, ...] = ()) -> Module | None:
        """The file that defines what `module` calls `path`, unless that is in another crate."""
        for index, name in enumerate(path):
            if name in ("crate", "self", "super"):
                module = {"crate": (), "self": module, "super": module[:-1]}[name]
            elif (*module, name) in self.names:
                module = (*module, name)
            elif (target := self.names[module].get(name)) and name != "*" and (*module, name) not in seen:
                return self.home(module, target + path[index + 1 :], (*seen, (*module, name)))
            else:
                return module if index else None
        return module

    def graph(self) -> Graph:
        """Has the files, and also the folders, whose last name is "*"."""
        graph: Graph = {}
        for module, paths in self.paths.items():
            for path in paths:
                if (home := self.home(module, path)) is None or home == module:
                    continue
                reason = f"{show(module)} uses {show(path)}"
                graph.setdefault(module, {})[home] = reason
                fork = next((depth for depth, (a, b) in enumerate(zip(module, home, strict=False), 1) if a != b), 0)
                if fork:
                    graph.setdefault((*module[:fork], "*"), {})[(*home[:fork], "*")] = reason
        return graph


def show(module: Module) -> str:
    return "::".join(module) or "the crate's root"


def circles(graph: Graph) -> Iterator[list[str]]:
    """Gives the imports in each circle, and cuts it to find the next."""
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            edges = list(pairwise(reversed(error.args[1])))
            yield [graph[user][used] for user, used in edges]
            del graph[edges[-1][0]][edges[-1][1]]


def main() -> int:
    listing = ["git", "ls-files", "*/src/lib.rs"]
    folders = sys.argv[1:] or [str(Path(file).parent) for file in subprocess.check_output(listing, text=True).split()]
    found = {
        f"{folder}: " + "\n    ".join(["a circle of imports", *sorted(circle)])
        for folder in folders
        for circle in circles(Crate(Path(folder)).graph())
    }
    for report in sorted(found):
        print(report)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
