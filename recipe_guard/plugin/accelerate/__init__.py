"""Replacing a recipe's costly parts with ones that compute the same thing."""

from recipe_guard.plugin.script.checklist import Checklist
from recipe_guard.plugin.script.patching import Script


def accelerate(script: Script, checklist: Checklist) -> None:
    checklist.add("acceleration", False, "no part of the script was recognised")
