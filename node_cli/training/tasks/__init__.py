"""A task turns a flat parameter vector into a loss, and into residuals where it has them."""
