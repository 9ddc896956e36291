"""Finding files, unpacking them and reading their lines."""
