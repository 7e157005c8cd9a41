"""One op interface (`backend.py`) and its three implementations: reference, cuda and cpu."""
