"""Ollama's chat templates, which are written in the language of Go's text/template package."""
