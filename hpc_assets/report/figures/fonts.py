"""Text as the installed fonts can show it, and how much room it takes."""

from bisect import bisect_right
from functools import cache

SMALL = 7.5
"""Points. A figure shown 1,100 px wide has them a little larger than life."""
NORMAL = 9.0
LARGE = 10.0

_BUNDLED = "DejaVu Sans"
_FALLBACKS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"),
)
_BOLD_WIDENING = 1.15


@cache
def families() -> tuple[str, ...]:
    """Matplotlib's own font, then those installed for the scripts that it lacks."""
    from matplotlib.font_manager import fontManager

    installed = {font.name for font in fontManager.ttflist}
    return (_BUNDLED, *(name for name in _FALLBACKS if name in installed))


def legible(text: str) -> str:
    """A character that no font has becomes its code point, so that names stay distinct."""
    return "".join(
        character if _advance(character) is not None else f"<U+{ord(character):04X}>"
        for character in " ".join(text.split())
    )


def width_of(text: str, size: float = NORMAL, bold: bool = False) -> float:
    """In inches, without kerning."""
    ems = sum(_advance(character) or 0 for character in legible(text))
    return ems * size / 72 * (_BOLD_WIDENING if bold else 1)


def shortened(
    text: str, inches: float, size: float = NORMAL, bold: bool = False, at_end: bool = False
) -> str:
    """Legible, and cut to fit. Long names tend to differ at their ends, so those are kept.

    An HPC's label is cut `at_end`, since a tissue's first word says most.
    """
    whole = legible(text)
    if width_of(whole, size, bold) <= inches + 1e-9:
        return whole

    def cut(kept: int) -> str:
        tail = 0 if at_end else kept // 3
        return f"{whole[: kept - tail]}…{whole[len(whole) - tail :]}"

    lengths = range(1, len(whole))
    return cut(bisect_right(lengths, inches, key=lambda kept: width_of(cut(kept), size, bold)))


@cache
def _advance(character: str) -> float | None:
    """The width in ems, in the first font that has the character in both weights."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    for family in families():
        regular, bold = (
            get_font(findfont(FontProperties(family=[family], weight=weight)))
            for weight in ("normal", "bold")
        )
        if character.isprintable() and all(
            f.get_char_index(ord(character)) for f in (regular, bold)
        ):
            regular.set_size(100, 72)
            return regular.load_char(ord(character)).linearHoriAdvance / 2**16 / 100
    return None
