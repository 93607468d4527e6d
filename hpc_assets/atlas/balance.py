"""Correcting an atlas for the hospitals, or the patients, that its tiles come from.

In the plain neighbour graph of real embeddings, a tile's neighbours are of its own hospital, so the
clusters are hospitals. Two things prevent that. One fixed linear map removes what tells the sites
apart, and the graph joins a tile only to tiles of other sites. Neither uses an outcome or a label,
and neither needs the site of a tile that is labelled later.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hpc_assets.atlas.shortlist import Groups
from hpc_assets.encoder.projection import Projection

LARGEST_SHARE = 2 / 3
"""A site or a patient with more of the tiles leaves too few others to find their neighbours in."""
_FEWEST_PATIENTS = 4
"""The mean of a smaller site says more about its patients than about the site."""
_SITE_WEIGHT = 2
"""The sites' offsets count double, since a few training sites understate a new one's."""
_RIDGE = 1e-3
"""As a share of the mean variance. It keeps a direction without any variance from being used."""


class Balance(NamedTuple):
    rule: Literal["site", "patient", "none"]
    reason: str
    """Why this rule was used, as a sentence."""
    groups: Groups = None
    """For each tile, the site or patient whose other tiles cannot be its neighbours."""
    correction: Projection | None = None


def fit_balance(
    z: NDArray[np.float32], patients: NDArray[np.int32], sites: NDArray[np.int32]
) -> Balance:
    """Balances the graph over sites if it can, and otherwise over patients.

    `patients` and `sites` have a code from 0 for each tile. An unknown site is -1, and all such
    tiles count as one site in the graph.
    """
    if np.bincount(patients).max() / len(z) > LARGEST_SHARE:
        return Balance("none", "One patient gives most of the tiles.")
    named, share = len(np.unique(sites[sites >= 0])), np.bincount(sites + 1).max() / len(z)
    correction = site_correction(z, patients, sites)
    if named > 1 and share <= LARGEST_SHARE:
        reason = f"The tiles come from {named} sites, and the largest gives {share:.0%} of them."
        return Balance("site", reason, sites + 1, correction)
    if named == 0:
        reason = "No patient has a site."
    elif (sites < 0).mean() > LARGEST_SHARE:
        reason = f"{share:.0%} of the tiles have no site."
    elif named == 1:
        reason = "Only one site is named."
    else:
        reason = f"One site gives {share:.0%} of the tiles."
    return Balance("patient", reason, patients, correction)


def site_correction(
    z: NDArray[np.float32], patients: NDArray[np.int32], sites: NDArray[np.int32]
) -> Projection | None:
    """The linear map that takes from an embedding the best prediction of its site's offset.

    An embedding is tissue plus an offset for its site. With covariances W within the sites and B
    between them, the best linear estimate of the tissue is W (W + B)^-1 z, the Wiener filter. So a
    direction is shrunk only as far as sites differ in it more than tissue does. There is no map
    unless two sites have enough patients.
    """
    z, patients, sites = z[sites >= 0], patients[sites >= 0], sites[sites >= 0]
    _, first, patient = np.unique(patients, return_index=True, return_inverse=True)
    _, site, sizes = np.unique(sites[first], return_inverse=True, return_counts=True)
    if (sizes >= _FEWEST_PATIENTS).sum() < 2:
        return None
    # Each patient counts once in their site's mean, however large their slides are.
    means = _means(_means(z, patient), site)
    between = np.atleast_2d(np.cov(means[sizes >= _FEWEST_PATIENTS].T))
    residuals = z - means.astype(np.float32)[site[patient]]
    within = (residuals.T @ residuals).astype(np.float64) / len(z)
    if not within.any():
        return None
    within += _RIDGE * within.diagonal().mean() * np.eye(len(within))
    axes = np.linalg.solve(within + _SITE_WEIGHT * between, within)
    return Projection(means.mean(axis=0).astype(np.float32), axes.astype(np.float32, "C"))


def _means(rows: NDArray[np.floating], group: NDArray[np.intp]) -> NDArray[np.float64]:
    weights = 1 / np.bincount(group)[group]
    return np.asarray(sparse.csr_array((weights, (group, np.arange(len(group))))) @ rows)
