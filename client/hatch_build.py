"""Adds the core package, which is outside this directory, to the light distribution."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A source distribution carries its own copy.
        carried = Path(self.root, "normserve")
        in_clone = Path(self.root, "../core/normserve")
        core = carried if carried.is_dir() else in_clone
        build_data["force_include"][str(core.resolve())] = "normserve"
