"""Measuring speed, beside other engines that are given the same work."""
