# Each study gets a copy of this file in <lake>/dagster, which is never overwritten.

telemetry:
  enabled: false

# A heavy step already uses every core, and each run is a process with its own libraries.
concurrency:
  runs:
    max_concurrent_runs: 3

# The first-visit dialog asks for an email address.
nux:
  enabled: false
