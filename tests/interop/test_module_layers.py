"""Checks that the top-level modules of each crate depend on each other in one direction."""

import graphlib
import re

import pytest
from harness import REPOSITORY_ROOT

CRATE_ROOTS = sorted(REPOSITORY_ROOT.glob("crates/*/src/lib.rs"))


def list_crate_paths(source):
    """Returns the text of each path that starts with `crate::`, with `use` trees split."""
    source = re.sub(r"//.*", "", source)
    paths = re.findall(r"crate::(\w+)", source)
    for use_tree in re.findall(r"use crate::\{([^;]*)\};", source):
        depth = 0
        paths.append("")
        for character in use_tree:
            depth += (character == "{") - (character == "}")
            if character == "," and depth == 0:
                paths.append("")
            else:
                paths[-1] += character
    return [path.strip() for path in paths]


def build_import_graph(crate_root):
    """Maps each top-level module to those that it uses, directly or through a re-export."""
    root_source = crate_root.read_text()
    modules = re.findall(r"^(?:pub )?mod (\w+);", root_source, re.MULTILINE)
    module_by_name = {}
    root_paths = list_crate_paths(root_source) + re.findall(r"pub use ([^;]*);", root_source)
    for path in root_paths:
        module, *names = re.findall(r"\w+", path) or [None]
        if module in modules:
            module_by_name.update(dict.fromkeys(names, module))
    module_by_name.update({module: module for module in modules})

    graph = {module: set() for module in modules}
    for file in crate_root.parent.rglob("*.rs"):
        module = file.relative_to(crate_root.parent).parts[0].removesuffix(".rs")
        if module in graph:
            names = [path.split("::")[0] for path in list_crate_paths(file.read_text())]
            graph[module] |= {module_by_name.get(name) for name in names} - {None, module}
    return graph


@pytest.mark.parametrize("crate_root", CRATE_ROOTS, ids=lambda path: path.parts[-3])
def test_top_level_modules_have_no_import_cycle(crate_root):
    graph = build_import_graph(crate_root)
    assert any(graph.values())
    # This raises CycleError, which names the modules.
    graphlib.TopologicalSorter(graph).prepare()
