"""What runs in each scheduler process: it checks, stages, votes and commits. It knows no SGLang and no HTTP."""
