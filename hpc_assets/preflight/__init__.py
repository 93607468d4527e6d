"""What `hpc check` finds in a study, and what it expects a run to cost."""
