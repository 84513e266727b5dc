"""Names from a user's data stay text in every format."""

import re

LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\, a bare [ or * would be read as its argument
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}
MARKDOWN = {character: "\\" + character for character in "\\`*_[]|$~"} | {
    "<": "&lt;",
    ">": "&gt;",
    "&": "&amp;",
    "\n": " ",
}


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(LATEX))


def markdown_text(text: str) -> str:
    # An underscore within a word starts no emphasis, and is easier to read bare.
    return re.sub(r"(?<=[^\W_])\\_(?=[^\W_])", "_", text.translate(str.maketrans(MARKDOWN)))


def csv_text(text: str) -> str:
    """A spreadsheet would run text that starts like a formula; a leading apostrophe stops it."""
    is_number = re.fullmatch(r"[+-]?[\d.]+(( ± | to )[+-]?[\d.]+)?", text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else text
