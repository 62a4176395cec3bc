"""Renders a number as a spreadsheet shows it, for Excel's decimal format codes."""

import re
from decimal import ROUND_HALF_UP, Decimal

# Quoted text, an escaped character, padding, a colour, or a character that stands for itself.
LITERAL = r'"[^"]*"|\\.|[_*].|\[[A-Za-z]+\]|[-+$€£¥():! %]'
FORMAT_PATTERN = re.compile(
    rf"(?P<prefix>(?:{LITERAL})*)(?P<integer>#+,#*0*|#*0+|#+)(?:\.(?P<decimals>0+))?(?P<suffix>(?:{LITERAL})*)"
)
# A currency symbol, which may be empty, and a locale id.
LOCALE_PATTERN = re.compile(r"\[\$([^-\]]*)(?:-\w+)?\]")
MAX_NUMBER = 1e15


def render_number(value: float, format_code: str) -> str | None:
    """Return None if `format_code` is not supported, as for fractions and scientific notation."""
    # The first section is for positive numbers.
    first_section, *other_sections = LOCALE_PATTERN.sub(r'"\1"', format_code).split(";")
    if value < 0 and not other_sections:
        magnitude = render_number(-value, format_code)
        return magnitude and f"-{magnitude}"
    match = FORMAT_PATTERN.fullmatch(first_section)
    if not match or not 0 <= value < MAX_NUMBER or (not value and len(other_sections) > 1):
        return None
    prefix, suffix = (re.findall(LITERAL, match[name]) for name in ("prefix", "suffix"))
    decimal_count = len(match["decimals"] or "")
    number = Decimal(str(value)).scaleb(2 * (prefix + suffix).count("%") + decimal_count)
    digits = str(int(number.to_integral_value(ROUND_HALF_UP))).zfill(decimal_count + 1)
    integer, decimals = digits[: len(digits) - decimal_count], digits[len(digits) - decimal_count :]
    if "," in match["integer"]:
        integer = f"{int(integer):,}"
    text = integer.lstrip("0").zfill(match["integer"].count("0")) + (f".{decimals}" if decimals else "")
    return "".join((*map(_render_literal, prefix), text, *map(_render_literal, suffix))).strip()


def _render_literal(literal: str) -> str:
    if literal[0] in "_*[":
        return ""
    return literal[1:-1] if literal[0] == '"' else literal[-1]
