"""How well each resolution clusters the tiles, without outcomes."""

from dataclasses import astuple

import polars as pl

from hpc_assets.lake.duck import run_file
from hpc_assets.lake.schema import Column, Table
from hpc_assets.lake.step import Step, Work
from hpc_assets.pipeline import columns as c
from hpc_assets.pipeline.hpcs.atlas import ATLAS, ATLAS_TILES, TILE_HPCS, read_sample, source_codes
from hpc_assets.pipeline.hpcs.compositions import TRAINING_TILE_HPCS
from hpc_assets.pipeline.inputs.training_set import TRAINING_PATIENTS
from hpc_assets.progress import progress

STABLE_ABOVE = 0.5
_PAPERS_RESOLUTION = 1.5
_SCORES = (
    Column("n_hpcs", "DOUBLE", "Number of HPCs."),
    Column("disruption", "DOUBLE", "D, a tile's mean distance to its HPC's centroid."),
    Column("silhouette", "DOUBLE", "Mean silhouette, by own and nearest other centroid.", True),
    Column("davies_bouldin", "DOUBLE", "DB, the Davies-Bouldin index.", True),
    Column("site_presence", "DOUBLE", "P, the mean share of the sites present in an HPC."),
)

RESOLUTION_SCORES = Table(
    "resolution_scores",
    "Each resolution's scores, averaged over the folds. Higher weighted scores are better.",
    (
        c.RESOLUTION,
        *_SCORES,
        Column("weighted_disruption", "DOUBLE", "(1 - D / greatest D) x P.", True),
        Column("weighted_silhouette", "DOUBLE", "Silhouette x P.", True),
        Column("weighted_davies_bouldin", "DOUBLE", "(1 - DB / greatest DB) x P.", True),
        Column(
            "stable_share",
            "DOUBLE",
            f"Share of its HPCs whose mean Jaccard index in the folds is above {STABLE_ABOVE}.",
        ).later(),
    ),
    key=("resolution",),
)
FOLD_RESOLUTION_SCORES = Table(
    "fold_resolution_scores",
    "The scores of each atlas.",
    (c.FOLD, c.RESOLUTION, *_SCORES),
    key=("fold", "resolution"),
)
RESOLUTION_KNEES = Table(
    "resolution_knees",
    "Where each weighted score peaks or levels off. The middle knee proposes the resolution.",
    (Column("score", "VARCHAR", "`disruption`, `silhouette` or `davies_bouldin`."), c.RESOLUTION),
    key=("score",),
)


@Step(
    group="fit",
    writes=(RESOLUTION_SCORES, FOLD_RESOLUTION_SCORES, RESOLUTION_KNEES),
    reads=(ATLAS, ATLAS_TILES, TRAINING_PATIENTS, TRAINING_TILE_HPCS),
    version=2,
    kept_versions=(1,),
)
def resolution_scores(work: Work) -> None:
    """Each resolution's cluster quality, weighted by the sites in its HPCs, and its stability."""
    from hpc_assets.atlas.scores import cluster_scores, knees, weigh_scores

    sites = work.read(TRAINING_PATIENTS).select("patient_id", "site")
    parts = zip(work.study.fold_names, work.inputs[ATLAS], work.inputs[ATLAS_TILES], strict=True)
    rows = []
    for fold, atlas, sample in progress(parts, len(work.inputs[ATLAS]), "Scoring atlases"):
        if atlas.rows:
            z, labels = read_sample(work, atlas)
            tiles = work.lake.read(ATLAS_TILES, [sample])
            codes = source_codes(tiles, sites)["site"].to_numpy()
            # A withdrawn patient's tiles have lost their rows, but not their vectors.
            kept = tiles["position"].to_numpy()
            scores = {r: cluster_scores(z[kept], each[kept], codes) for r, each in labels.items()}
            rows += [(fold, resolution, *astuple(each)) for resolution, each in scores.items()]
    per_fold = FOLD_RESOLUTION_SCORES.from_rows(rows)
    weighted = weigh_scores(per_fold.filter(pl.col("fold") != "all"))
    work.write(FOLD_RESOLUTION_SCORES, per_fold)
    resolutions = progress(weighted["resolution"], weighted.height, "Matching HPCs across folds")
    stable = pl.Series([_stable_share(work, each) for each in resolutions], dtype=pl.Float64)
    work.write_parts(RESOLUTION_SCORES, [weighted.with_columns(stable_share=stable)])
    work.write(RESOLUTION_KNEES, RESOLUTION_KNEES.from_rows(list(knees(weighted).items())))


def best_matches(work: Work, resolution: float) -> pl.DataFrame:
    """For each HPC of fold `all`, its best match in each other fold, with their `jaccard` index."""
    return run_file("stability", {TILE_HPCS: work.paths(TRAINING_TILE_HPCS)}, resolution=resolution)


def _stable_share(work: Work, resolution: float) -> float | None:
    means = best_matches(work, resolution).group_by("hpc").agg(pl.mean("jaccard"))
    share: float | None = means.select((pl.col("jaccard") > STABLE_ABOVE).mean()).item()
    return share


def unsupervised_choice(work: Work) -> float:
    """The resolution to report, from the settings and the resolution scores, without outcomes."""
    from hpc_assets.atlas.scores import choose_resolution, is_continuum

    settings, knees = work.study.atlas, dict(work.read(RESOLUTION_KNEES).rows())
    scores = work.read(RESOLUTION_SCORES)
    work.facts["is_continuum"] = is_continuum(scores)
    wanted = settings.default_resolution or choose_resolution(knees, scores) or _PAPERS_RESOLUTION
    return min(settings.resolutions, key=lambda resolution: abs(resolution - wanted))
