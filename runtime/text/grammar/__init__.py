"""Keeping output within a GBNF grammar or a JSON schema."""
