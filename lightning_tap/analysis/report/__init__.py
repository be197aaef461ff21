"""From a run to plots, and to the page that holds them all."""
