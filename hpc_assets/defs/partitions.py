"""Addresses in the lake as Dagster partitions."""

import dagster as dg

from hpc_assets.lake.commit import Address
from hpc_assets.lake.step import Step
from hpc_assets.study.model import Study


def partitions_of(study: Study, step: Step) -> dg.PartitionsDefinition[str] | None:
    keys = {"cohort": list(study.cohorts), "fold": study.fold_names}
    dimensions: dict[str, dg.PartitionsDefinition[str]] = {
        name: dg.StaticPartitionsDefinition(keys[name]) for name in step.partitioned_by
    }
    if len(dimensions) > 1:
        return dg.MultiPartitionsDefinition(dimensions)
    return next(iter(dimensions.values()), None)


def dependency(step: Step, parent: Step) -> dg.AssetDep:
    """Dagster would look for a cohort's name among the folds."""
    needs_all = parent.partitioned_by and set(step.partitioned_by).isdisjoint(parent.partitioned_by)
    return dg.AssetDep(
        parent.name, partition_mapping=dg.AllPartitionMapping() if needs_all else None
    )


def partition_key(address: Address) -> str | None:
    if len(address.partition) > 1:
        return dg.MultiPartitionKey(address.partition)
    return next(iter(address.partition.values()), None)


def address_of(step: Step, context: dg.AssetExecutionContext) -> Address:
    if not step.partitioned_by:
        return Address(step.name)
    key = context.partition_key
    if isinstance(key, dg.MultiPartitionKey):
        return Address(step.name, **key.keys_by_dimension)
    return Address(step.name, **{step.partitioned_by[0]: key})
