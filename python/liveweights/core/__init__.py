"""Manifest, copy plan, staging, digests, deltas and memory state. Knows neither SGLang nor HTTP."""
