# Chosen from the devices that are present.
name: auto
