"""A published table's own names for our columns, by which it is also recognised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpc_assets.inputs.spelling import plain_name


@dataclass(frozen=True, eq=False)
class Layout:
    """Titles are given as plain names. Spaces part the alternatives, of which the first wins."""

    signature: tuple[str, ...]
    """Titles that a header must all have."""
    titles: Mapping[str, str]
    """By our column name."""
    time_unit: str | None = None

    def fits(self, titles: Mapping[str, str]) -> bool:
        return all(any(name in titles for name in names.split()) for names in self.signature)

    def titles_in(self, header: Sequence[str]) -> dict[str, str]:
        """The header's title for each of our columns that it has."""
        titles = titles_by_name(header)
        return {
            ours: found[0]
            for ours, names in self.titles.items()
            if (found := [titles[name] for name in names.split() if name in titles])
        }


def titles_by_name(header: Sequence[str]) -> dict[str, str]:
    """Also without a prefix, as in `demographic.gender`, and as written, as in `_PATIENT`."""
    return (
        {plain_name(title.rpartition(".")[2]): title for title in reversed(header)}
        | {title.strip().lower(): title for title in header}
        | {plain_name(title): title for title in header}
    )
