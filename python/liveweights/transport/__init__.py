"""One file a transport, with both of its ends. A transport only yields buckets of named tensors."""
