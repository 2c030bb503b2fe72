"""Trace, train, solve and bundle; and `prepare` and `plan`, which span them."""
