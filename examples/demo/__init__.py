"""A byte-level language model in NumPy, trained with fusestep. Run `python -m examples.demo --help`."""
