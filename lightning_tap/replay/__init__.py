"""Feeding a recording back into training: the loader, the export, and restoring a step."""
