"""records.py ROUNDS: ordinary work on records, in Python and in the standard library."""

import difflib
import itertools
import json
import re
import sys
import textwrap
import zlib
from fractions import Fraction


def encode(records: list[dict[str, object]]) -> int:
    text = json.dumps(records, indent=1)
    return len(json.loads(text)) + len(re.findall(r"\d+", text)) + len(zlib.compress(text.encode(), 1))


def compare(words: list[str]) -> float:
    return sum(difflib.SequenceMatcher(None, a, b).ratio() for a, b in itertools.pairwise(words))


def add_up(count: int) -> Fraction:
    return sum((Fraction(n % 7, n % 11 + 1) for n in range(count)), Fraction())


def main() -> None:
    records: list[dict[str, object]] = [{"id": n, "name": str(n) * 5, "tags": [1.5, n]} for n in range(10_000)]
    words = [f"{n * n:x}-{n}-{n * 31:o}" for n in range(3000)]
    for _ in range(int(sys.argv[1])):
        encode(records)
        compare(words)
        add_up(40_000)
        textwrap.fill(" ".join(words * 3))


main()
