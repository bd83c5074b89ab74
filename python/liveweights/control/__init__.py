"""What runs in the server's front end: it owns the open transaction, and serves the routes. It knows no SGLang."""
