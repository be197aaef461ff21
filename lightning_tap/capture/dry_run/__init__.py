"""A dry run: the same capture as in a real run, into a sink that only notes shapes."""
