"""BRIDGE: goes once its users have moved."""

# ruff: noqa
# mypy: ignore-errors
from __future__ import annotations
import ctypes, itertools, mmap, os, sys, weakref, struct
from bisect import bisect_left, bisect_right
from types import SimpleNamespace
import numpy as np
from nbkit.core.errors import DataError
from nbkit.core.files import reading

MEGATRON_HEADER = struct.Struct("<9sQBQQ")


class DocumentIndex:
    def __init__(self, shard):
        from nbkit.mixture.source import load_index

        self.index = load_index(shard)

    def starts(self, start, stop):
        return (self.index.between(start, stop) - start).tolist()
