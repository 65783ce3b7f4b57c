"""Puts the command's flags in the place of the functions and arguments that a sentence names."""

from __future__ import annotations

import re
from collections.abc import Callable

Reword = Callable[[str], str]  # Either `for_the_command`, or `str` to leave a sentence as it is.

# A line may have been wrapped at any space. What follows a dot or an opening bracket is the user's own code.
_FLAGS = {
    r"accuracy\(\) shares the error out, and repair\(\)": "--repair",
    r"without replay=True, or --diagnose": "without --diagnose",
    r"ax\.capture can compare the two": "Only the Python API can compare the two, with ax.capture",
    r"ax\.watch finds": "--watch finds",
    r"see (?:table\(\)|findings)": "see the report",
    r"`?diagnose\(\)`?": "--diagnose",
    r"`?repair\(\)`?": "--repair",
    r"rules='(\w+)'": r"--rules \1",
    r"Draw the batch outside the function, and pass such state as an argument": (
        "Keep such state out of the model's forward, and pass it in from the loop"
    ),
}
_PATTERNS = [(re.compile(r"(?<![\w.(])" + words.replace(" ", r"\s+")), flag) for words, flag in _FLAGS.items()]


def for_the_command(text: str) -> str:
    for pattern, flag in _PATTERNS:
        text = pattern.sub(flag, text)
    return text
