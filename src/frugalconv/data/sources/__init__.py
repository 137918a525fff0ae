"""Sources: each maps a dataset name, a directory layout or a Python object to a `DatasetManifest`."""
