"""Reading and writing files on disks and in object stores, and caching them on a node."""
