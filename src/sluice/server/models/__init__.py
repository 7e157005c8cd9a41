"""The models behind one port: which are served, which are loaded, and who is using them."""
