"""The file formats. Each reader module has the functions `read_metadata` and `read`."""
