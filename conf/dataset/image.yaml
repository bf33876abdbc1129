# The pixels of a picture.
kind: image
