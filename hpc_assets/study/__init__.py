"""`study.yaml` as a validated model."""
