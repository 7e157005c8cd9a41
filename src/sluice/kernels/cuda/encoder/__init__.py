"""The ops that only encoders need."""
