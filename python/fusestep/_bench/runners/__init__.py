"""The libraries that race, each behind the interface in `runner.py`."""
