"""Copying a run and removing streams from it. Neither needs torch."""
