"""`longtail predict`: any number of images into one file, with resuming."""
