"""What makes tiles' features comparable: one encoder, one width and one scale."""

from collections.abc import Mapping
from dataclasses import dataclass

from hpc_assets.encoder.known import canonical_name
from hpc_assets.errors import StudyError

# Scanners differ by about a tenth at one magnification, and tiles of 224 and 256 px by 14%.
SCALE_TOLERANCE = 1.12


@dataclass(frozen=True)
class FeatureKind:
    encoder: str
    width: int
    tile_um: float

    def __str__(self) -> str:
        return f"{self.width:,} features from '{self.encoder}' for tiles of {self.tile_um:.4g} um"

    def is_like(self, other: "FeatureKind") -> bool:
        return (
            canonical_name(self.encoder) == canonical_name(other.encoder)
            and self.width == other.width
            and 1 / SCALE_TOLERANCE <= self.tile_um / other.tile_um <= SCALE_TOLERANCE
        )


def usual_kind(kinds: Mapping[str, FeatureKind]) -> tuple[str, FeatureKind]:
    """A file of the median width and scale, with its kind."""
    ordered = sorted(
        kinds.items(),
        key=lambda item: (canonical_name(item[1].encoder), item[1].width, item[1].tile_um),
    )
    return ordered[len(ordered) // 2]


def refuse_unlike(kinds: Mapping[str, FeatureKind], owner: str, wanted: FeatureKind) -> None:
    """`kinds` are by file or slide, and `owner` has the `wanted` one."""
    if odd := [name for name, kind in kinds.items() if not kind.is_like(wanted)]:
        others = f" {len(odd) - 1:,} more differ too." if odd[1:] else ""
        raise StudyError(
            f"One study cannot mix encoders or scales. {odd[0]} has {kinds[odd[0]]}, but {owner} "
            f"has {wanted}.{others} Remove or extract again those that are wrong. If two names "
            "mean one model, give it as features.encoder. To change them all, use "
            "`hpc run --refit`."
        )
