"""Per-slide work on a Dask cluster. Dask is imported only when there is work for one."""
