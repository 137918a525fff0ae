"""Speed and memory against targets: `python -m benchmarks`."""
