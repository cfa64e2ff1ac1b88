"""Runs a `zig cc -shared` command. That refuses --filter, so a library that needs it goes straight to zig's linker."""

import os
import sys

zig, *arguments = sys.argv[1:]
if any(argument.startswith("-Wl,--filter") for argument in arguments):
    options = [part for argument in arguments if argument.startswith("-Wl,") for part in argument.split(",")[1:]]
    objects = [argument for argument in arguments if argument.endswith(".o")]
    arguments = ["ld.lld", "-shared", *options, *objects, "-o", arguments[arguments.index("-o") + 1]]
os.execv(zig, [zig, *arguments])
