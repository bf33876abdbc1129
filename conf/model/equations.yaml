# Your own equations, with parameters, networks and events.
kind: equations
