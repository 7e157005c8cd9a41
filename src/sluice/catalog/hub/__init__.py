"""Finds and fetches models on the Hugging Face hub."""
