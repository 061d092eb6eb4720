"""The file formats. Each module has `survey`, which looks at a file, and `read`."""
