"""Drift checks: whether new slides are like those that the models were fitted on."""
