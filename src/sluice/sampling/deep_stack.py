"""Gives llguidance's compiler a stack that fits the grammar.

It recurses once for each rule or `$ref` in a chain, and a stack that overflows ends the whole process.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sluice.portability.process import MAX_STACK

BASE_STACK = 16 << 20
STACK_PER_CHARACTER = 1024  # Only the pages that the compiler reaches take memory.

Result = TypeVar("Result")

_starting = threading.Lock()  # The size of new threads' stacks is a setting of the whole process.


def on_deep_stack(compile_source: Callable[[str], Result], source: str) -> Result:
    with ThreadPoolExecutor(1, thread_name_prefix="sluice-grammar") as pool:
        with _starting:
            usual = threading.stack_size(min(BASE_STACK + STACK_PER_CHARACTER * len(source), MAX_STACK))
            try:
                compiled = pool.submit(compile_source, source)
            finally:
                threading.stack_size(usual)
        return compiled.result()
