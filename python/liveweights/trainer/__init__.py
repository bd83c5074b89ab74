"""The trainer's side of an update: from gathered tensors to one decision on many servers.

A publish goes through `publisher` (the calls), `sender` (checks and deltas), `channels` (the bytes), `decision`
(votes and commit) and `client` (HTTP). `remote` reaches other nodes, `recovery` ends what a dead publisher left
open, and `catchup` brings a server that is behind up to date.
"""
