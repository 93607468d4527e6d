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

# Progress and errors are in the event log. Capturing stdout too takes helper processes for each
# run, which print tracebacks on Ctrl-C.
compute_logs:
  module: dagster.core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager
