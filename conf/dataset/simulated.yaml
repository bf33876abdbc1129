# Data simulated from equations that the experiment gives.
kind: simulated
