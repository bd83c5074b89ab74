"""SGLang servers as Ray actors."""
