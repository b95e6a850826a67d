"""Numbers about the data, as tables. Nothing here draws."""
