"""The HTTP server: routes and wire formats over one engine."""
