"""The steps of `make test-gpu`. tests/live/gpu_report.py runs each in a process of its own."""
