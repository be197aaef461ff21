"""The interactive page, built on Bokeh. `server.Viewer` serves it."""
