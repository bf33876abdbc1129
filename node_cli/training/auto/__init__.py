"""`optimizer=auto`: each stage and each further start is chosen by what the fit so far shows."""
