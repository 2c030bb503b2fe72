"""Tokenizers, chat templates and grammars."""
