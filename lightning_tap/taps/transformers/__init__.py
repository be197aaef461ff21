"""`TapCallback`, and all that knows of transformers."""
