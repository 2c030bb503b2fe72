"""Bundles on the Hugging Face hub: what a repository holds, and putting one there."""
