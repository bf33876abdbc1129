"""A trampoline, since a chain of `define`s can be deeper than Python's recursion limit.

A recursive function is written as a generator: it yields each call, and is sent that call's result.
"""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")
Call = Generator[Any, int, Result]


def run_trampoline(work: Call[int]) -> int:
    stack: list[Call[int]] = [work]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return int(result)


def gather(calls: Iterable[Call[int]]) -> Call[list[int]]:
    results = []
    for call in calls:
        results.append((yield call))
    return results
