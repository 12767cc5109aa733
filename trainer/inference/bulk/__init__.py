"""`longtail predict` for any number of images: printing the predictions, or writing them to a resumable file."""
