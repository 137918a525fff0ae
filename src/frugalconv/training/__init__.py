"""`fc.train`. `api.run_training` shows the steps in order."""
