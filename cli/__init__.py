"""Thin commands: parse, call, print. Slow imports happen inside a command."""
