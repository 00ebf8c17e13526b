"""The parser of Markdown: CommonMark with GitHub's tables."""

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine, table

from emdr2_hf.data import limits


class _Parser(MarkdownIt):
    """Nothing is rendered, so every kind of address counts as one, and none needs encoding."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url


def _table(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """One token, with the source of its lines.

    The library's rule makes four tokens of each cell, and ends a table whose rows are often shorter than its header.
    """
    if not table(state, first, end, silent=True):
        return False
    if silent:
        return True
    parent, state.parentType = state.parentType, "table"
    line = first + 2
    while line < end and not _ends_a_table(state, line, end):
        line += 1
    lines = [getLine(state, number) for number in (first, *range(first + 2, line))]
    state.push("table", "", 0).content = "\n".join(lines)
    state.parentType, state.line = parent, line
    return True


def _ends_a_table(state: StateBlock, line: int, end: int) -> bool:
    if state.sCount[line] < state.blkIndent or state.isEmpty(line) or state.is_code_block(line):
        return True
    return any(starts(state, line, end, True) for starts in state.md.block.ruler.getRules("blockquote"))


# Below its own limit on nesting, the parser drops text. Ours comes first.
PARSER = _Parser("commonmark", {"maxNesting": 3 * limits.NESTING}).enable("table")
PARSER.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})


def cells(line: str) -> list[str]:
    """Those of a table's line, as inline Markdown."""
    found = escapedSplit(line.strip())
    if found and not found[0]:
        del found[0]
    if found and not found[-1]:
        del found[-1]
    return [cell.strip() for cell in found]


def indented_code(markdown: str) -> list[list[int]]:
    """For each block of it, its first line and the line after its last."""
    return [token.map for token in PARSER.parse(markdown) if token.type == "code_block" and token.map]
