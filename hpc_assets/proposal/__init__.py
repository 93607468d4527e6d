"""A study proposed from the files in a folder, for `hpc init`."""
