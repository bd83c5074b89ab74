"""Thin adapters over `Publisher`. Each imports its framework only when used."""
