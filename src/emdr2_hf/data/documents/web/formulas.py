"""MathML as one line, such as "1/2" or "x^(n+1)"."""

import re

from selectolax.lexbor import LexborNode

_SIGNS = {"msup": "^", "msub": "_", "msubsup": "_^", "mover": "^", "munder": "_", "munderover": "_^"}
_INVISIBLE_OPERATORS = dict.fromkeys(range(0x2061, 0x2065), " ")
_ONE_TERM = re.compile(r"[-\u2212]?(?:\d+(?:[.,]\d+)*|[^\W\d_]+|.?)|\([^()]*\)")


def write_formulas(content: LexborNode) -> None:
    for drawn in reversed(content.css(".katex-mathml + .katex-html")):
        drawn.decompose()
    for formula in reversed(content.css(r"math, m\:math, mml\:math")):
        line = " ".join(_line(formula).split())
        formula.replace_with(f" {line} " if _needs_gaps(formula) else line)


def _needs_gaps(formula: LexborNode) -> bool:
    before = formula.prev.text()[-1:] if formula.prev else ""
    after = formula.next.text()[:1] if formula.next else ""
    return before.isalnum() or after.isalnum() or formula.attributes.get("display") == "block"


def _line(node: LexborNode) -> str:
    name = (node.tag or "").rpartition(":")[2]
    if name in ("annotation", "annotation-xml", "mphantom", "mspace"):
        return " "
    parts = [_line(child) for child in node.iter() if child.is_element_node]
    if not parts:
        return node.text().strip().translate(_INVISIBLE_OPERATORS)
    if name in _SIGNS:
        scripts = [sign + term(part) for sign, part in zip(_SIGNS[name], parts[1:], strict=False)]
        return f"{term(parts[0])}{''.join(scripts)} "
    if name == "mfrac":
        has_no_bar = re.fullmatch(r"0[a-z]*", node.attributes.get("linethickness") or "")
        return f" {(' choose ' if has_no_bar else '/').join(map(term, parts))} "
    if name == "mfenced":
        return f"{node.attributes.get('open', '(') or ''}{', '.join(parts)}{node.attributes.get('close', ')') or ''}"
    return _joined(name, parts)


def _joined(name: str, parts: list[str]) -> str:
    if name == "msqrt":
        return f"√{term(_row(parts))} "
    if name == "mroot":
        return f"{term(parts[0])}^(1/{term(parts[-1])})"
    if name in ("semantics", "maction"):
        return parts[0]
    separator = {"mtable": "; ", "mtr": ", ", "mlabeledtr": ", ", "mmultiscripts": " "}.get(name)
    return separator.join(part.strip() for part in parts) if separator else _row(parts)


def _row(parts: list[str]) -> str:
    """With a gap where two numbers meet."""
    line = ""
    for part in parts:
        if line[-1:].isdigit() and part[:1].isdigit():
            line += " "
        elif re.match(r"[-+\u2212=<>),]", part):
            line = line.rstrip()
        line += part.lstrip() if re.search(r"[-+\u2212=<>(]$", line[-1:]) else part
    return line


def term(line: str) -> str:
    """In brackets, if it is more than one number or name."""
    line = line.strip()
    return line if _ONE_TERM.fullmatch(line) else f"({line})"
