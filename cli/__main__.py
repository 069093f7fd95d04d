"""Lets launchers such as torchrun start the command as a module."""

from . import main

main(prog_name="draftcache")
