"""Reducing a tensor before it is stored."""
