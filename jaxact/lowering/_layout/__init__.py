"""The lowerings of a change of layout."""
