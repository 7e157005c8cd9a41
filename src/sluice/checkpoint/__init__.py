"""GGUF files, safetensors folders and hub names, each read as one config and one set of named weights."""
