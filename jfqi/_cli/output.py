"""Text that is safe to print."""

from collections.abc import Iterable


def printable(text: object) -> str:
    """One line in which control characters are spelled out, so that a label cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    for heading, text in facts:
        print(f"{heading:<18}{printable(text)}")
