# Measurements in files.
kind: table
