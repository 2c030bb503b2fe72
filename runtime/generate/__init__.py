"""Scheduling generations, and sampling their tokens."""
