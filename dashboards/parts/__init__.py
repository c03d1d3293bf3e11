"""Pieces of pages. Some also go into the HTML files that `report` and `review` write."""
