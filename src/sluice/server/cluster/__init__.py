"""The server on Ray Serve, which places, routes to and replaces the replicas. Needs the `ray` extra."""
