"""Access to image files: listing folders and archives, and finding the files that a table names."""
