"""`longtail predict` for any number of images: printing their rows, or writing them to a resumable file."""
