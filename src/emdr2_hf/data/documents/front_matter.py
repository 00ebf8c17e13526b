"""The YAML or TOML at the top of a Markdown file."""

import re
import tomllib
from typing import Any

import yaml

from emdr2_hf.errors import warn

# What follows the first line must look like a setting, since a rule and an underlined heading look the same.
_BLOCK = re.compile(
    r"\s*(---|\+\+\+)[ \t]*\n(?P<settings>(?:[ \t]*(?:#.*)?\n)*(?:[\"']?[\w .-]+[\"']?(?::\s|[ \t]*=)(?s:.*?))??)"
    r"^(?:\1|\.\.\.)[ \t]*$",
    re.MULTILINE,
)


class _Loader(yaml.BaseLoader):
    """Values stay as they were typed. Aliases are empty, since a few can stand for gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        self.get_event()
        return yaml.ScalarNode("tag:yaml.org,2002:str", "")


def length(markdown: str) -> int:
    return found.end() if (found := _BLOCK.match(markdown)) else 0


def separate(markdown: str, place: str) -> tuple[dict[str, str | list[str]], str]:
    """The settings that are a text or a list of texts, and the rest of the document."""
    if not (found := _BLOCK.match(markdown)):
        return {}, markdown
    try:
        settings = tomllib.loads(found["settings"]) if found[1] == "+++" else yaml.load(found["settings"], _Loader)
        values = {str(name): _texts(value) for name, value in dict(settings or {}).items()}
    except (yaml.YAMLError, ValueError) as error:
        warn(f"{place}: the front matter is not valid, and is read as text ({' '.join(str(error).split()):.120}).")
        return {}, markdown
    return {name: value for name, value in values.items() if value}, markdown[found.end() :]


def _texts(value: Any) -> str | list[str]:
    if isinstance(value, list):
        return [str(item) for item in value if not isinstance(item, list | dict)]
    return "" if isinstance(value, dict) else str(value)
