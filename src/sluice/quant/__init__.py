"""Weight formats: their block geometry, reference decoders and encoders."""
