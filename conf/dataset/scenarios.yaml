# Starting conditions with no observations, for loss=objective.
kind: scenarios
