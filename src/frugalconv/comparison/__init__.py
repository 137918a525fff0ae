"""`fc.compare`: trials, the process pool and the report."""
