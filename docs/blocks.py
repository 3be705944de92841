"""The examples on a page: running them, and comparing or replacing the outputs that the page shows.

An example is a fenced block of `python` or `sh`. A block of `text` that follows it directly is its output.
"""

import contextlib
import io
import itertools
import re
import shlex
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

RunCommand = Callable[[list[str]], object]

_EXAMPLE = re.compile(r"(?ms)(^```(python|sh)\n(.*?)^```\n)(?:\n```text\n(.*?)^```\n)?")
_WIDTH = 110
_NUMBER = re.compile(r"([-+]?\d+(?:,\d{3})*(?:\.\d+)?)")
_DATE_OR_FINGERPRINT = re.compile(r"\b(\d{4}-\d\d-\d\d|[0-9a-f]{12})\b")
_TOLERANCE = 0.02  # other processors round differently, which can move a case across a threshold


class Example(NamedTuple):
    language: str
    code: str
    shown: str | None
    printed: str

    @property
    def needs_output(self) -> bool:
        """A command's output is optional. One that was not run, such as the demo, keeps what the page shows."""
        return bool(self.printed) and (self.language == "python" or self.shown is not None)

    @property
    def is_stale(self) -> bool:
        was_run = self.language == "python" or bool(self.printed)
        return was_run and self.shown is not None and not agree(self.shown, self.printed)


def run_examples(markdown: str, run_command: RunCommand) -> Iterator[Example]:
    """Each example in turn, in the working directory. The Python ones share their variables."""
    names: dict[str, Any] = {}
    for match in _EXAMPLE.finditer(markdown):
        _, language, code, shown = match.groups()
        if language == "python":
            printed = _printed_by(exec, code, names)
        else:
            printed = "".join(_printed_by_line(line, run_command) for line in code.replace("\\\n", "").splitlines())
        yield Example(language, code, shown, printed)


def with_outputs(markdown: str, examples: Iterator[Example]) -> str:
    """The page, with what each of its examples printed in place of what it showed."""

    def replacement(match: re.Match) -> str:
        example = next(examples)
        if example.needs_output:
            return f"{match[1]}\n```text\n{_wrapped(example.printed)}\n```\n"
        return match[1] if example.language == "python" else match[0]

    return _EXAMPLE.sub(replacement, markdown)


def agree(shown: str, printed: str) -> bool:
    """Whether the words are the same, and the numbers are within 2% or one in the last digit."""
    first, second = (_NUMBER.split(_DATE_OR_FINGERPRINT.sub("", text)) for text in (shown, printed))
    words, other_words = ([part.split() for part in parts[::2]] for parts in (first, second))
    return words == other_words and all(map(_is_close, first[1::2], second[1::2]))


def write_photos(folder: Path) -> None:
    """A stand-in for the reader's own folder of photographs, with two classes."""
    for index in range(20):
        (subfolder := folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 36), (200 * (index % 2), index, 90)).save(subfolder / f"{index}.png")


def _is_close(shown: str, printed: str) -> bool:
    expected, found = (float(number.replace(",", "")) for number in (shown, printed))
    last_digit = 10.0 ** -len(shown.partition(".")[2])
    return abs(found - expected) <= max(1.5 * last_digit, _TOLERANCE * abs(expected))


def _printed_by(function: Callable[..., object], *arguments: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()


def _printed_by_line(line: str, run_command: RunCommand) -> str:
    """Of a shell's features, this knows `| head -n N` and `head -n N FILE`."""
    match shlex.split(line, comments=True):
        case [*words, "|", "head", "-n", count]:
            return "".join(_printed_by(run_command, words).splitlines(keepends=True)[: int(count)])
        case ["head", "-n", count, path]:
            with open(path) as file:
                return "".join(itertools.islice(file, int(count)))
        case words:
            return _printed_by(run_command, words)


def _wrapped(text: str) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, break_on_hyphens=False, break_long_words=False)
    return "\n".join(wrapper.fill(line) for line in text.strip("\n").splitlines())
