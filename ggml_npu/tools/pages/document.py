"""What a report says, whichever way it is shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Section:
    heading: str
    rows: Sequence[tuple[str, str]] = ()  # a label and its text; an empty label continues a row
    commands: Sequence[tuple[str, str]] = ()  # what one is for, and the command


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    sections: Sequence[Section]
    passed: bool | None = None

    def text(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"{self.title}: {self.subtitle}"
        for section in self.sections:
            if section.heading:
                yield from ("", section.heading)
            width = max([12, *(len(label) for label, _ in section.rows)])
            yield from (f"  {label:<{width}}  {text}" for label, text in section.rows)
            for purpose, command in section.commands:
                yield from (f"  {purpose}:", f"    {command}")


def printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.2f} MB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
