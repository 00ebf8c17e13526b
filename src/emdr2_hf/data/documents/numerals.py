"""A list's number in the style that the list asks for."""

from string import ascii_lowercase

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_ALPHABETS = {
    "a": ascii_lowercase,
    "\N{CYRILLIC SMALL LETTER A}": "абвгдежзиклмнопрстуфхцчшщыэюя",
}
_CHINESE = ["", *"一二三四五六七八九"]
_LARGEST = 3999  # above it, every style gives digits


def numeral(number: int, first: str) -> str:
    """A style is named by its first number: "1", "01", "1st", "a", "A", "i", "I" and so on. An unknown one is "1"."""
    if not first:
        return ""
    if first == "01":
        return f"{number:02}"
    if not 0 < number <= _LARGEST:
        return str(number)
    shown = _in_lower_case(number, first.lower())
    return shown.upper() if first.isupper() else shown


def _in_lower_case(number: int, first: str) -> str:
    if first in _ALPHABETS:
        rounds, position = divmod(number - 1, len(_ALPHABETS[first]))
        return _ALPHABETS[first][position] * (rounds + 1)  # y, z, aa, bb
    if first == "i":
        return _roman(number)
    if first == "1st":
        endings = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
        return f"{number}{endings.get(number % 10, 'th')}"
    if first == "①" and number <= 20:
        return chr(ord(first) + number - 1)
    if first == "一" and number < 100:
        tens, ones = divmod(number, 10)
        return {0: "", 1: "十"}.get(tens, f"{_CHINESE[tens]}十") + _CHINESE[ones]
    return str(number)


def _roman(number: int) -> str:
    shown = ""
    for letters, worth in _ROMAN.items():
        times, number = divmod(number, worth)
        shown += letters * times
    return shown
