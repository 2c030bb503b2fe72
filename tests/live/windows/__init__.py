"""`make test-windows`: the runtime's tests, in the run-only install for Windows, under Wine."""
