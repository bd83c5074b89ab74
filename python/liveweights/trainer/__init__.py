"""The trainer's side: `Publisher`, gathering and names."""
