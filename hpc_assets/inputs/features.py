"""A table of immune scores, or of any other numeric features of patients."""

from collections.abc import Collection

import numpy as np

from hpc_assets.errors import StudyError
from hpc_assets.inputs import limits
from hpc_assets.inputs.matrix import Profiles, combine, read_matrix
from hpc_assets.study.tables import TableSource


def read_features(source: TableSource, patients: Collection[str]) -> Profiles:
    matrix = read_matrix(source, patients, np.float64)
    if len(matrix.features) > limits.MAX_FEATURES:
        raise StudyError(
            f"{source.path} has {len(matrix.features):,} features, and the limit is "
            f"{limits.MAX_FEATURES:,}. If they are genes, give the file as `expression`."
        )
    return combine(matrix, [name or None for name in matrix.features], source.path.name)
