"""Charts, thumbnails, CSV tables and HTML pages."""
