"""The checks that produce findings, and the text and files that report them."""
