"""Atomic, checked weight updates for a running SGLang server."""
