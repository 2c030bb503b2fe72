"""Errors, progress, files, RAM and disks: what all of hotcold asks of the system."""
