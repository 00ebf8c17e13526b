"""Where a link leads."""

import re

TEMPLATE_TAG = r"\{\{[^{}]*\}\}|\{%[^{}]*%\}"
_LEADS_NOWHERE = re.compile(r"#|$|(?:javascript|vbscript|data):", re.IGNORECASE)


def target(address: str) -> str:
    """As it was written. Empty for a place on the same page, a script, or what only a site's generator knows."""
    address = re.sub(r"[\x00-\x1f\x7f-\x9f]", "", without_tags(address)).strip()
    return "" if _LEADS_NOWHERE.match(address) else address


def without_tags(address: str) -> str:
    """Both {{ site.url }}/a and {% page "/a" %} give /a. With any other variable in it, the address is unknown."""
    address = re.sub(TEMPLATE_TAG, _path, address.strip())
    address = re.sub(r"^(?:\{\{[^{}]*\}\}(?=/|\{\{)|\{\{\s*site\.(?:base_?)?url\s*\}\})+", "", address)
    return "" if re.search(TEMPLATE_TAG, address) else address


def _path(tag: re.Match[str]) -> str:
    """The path that a tag names, or else the tag."""
    quoted = re.match(r"\{[{%][-<%]?\s*(?:\w+\s+)?([\"'])(.*?)\1", tag[0])
    bare = re.fullmatch(r"\{%-?\s*(?:link|post_url)\s+(\S+)\s*-?%\}", tag[0])
    return quoted[2] if quoted else bare[1] if bare else tag[0]
