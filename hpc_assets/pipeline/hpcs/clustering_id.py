"""The name of the reported HPCs, to which lists, mappings and descriptions of them are tied."""

from hpc_assets.lake.releases import name_clustering
from hpc_assets.lake.step import Work
from hpc_assets.pipeline.hpcs.atlas import ATLAS
from hpc_assets.pipeline.models.cox import chosen_resolution


def clustering_id(work: Work) -> str:
    """For a step of fold `all` that reads `atlas` and `chosen_resolution`."""
    return name_clustering(work.only(ATLAS).key, chosen_resolution(work))
