"""The modules and datasets of the built-in `model=module` experiments. A user could have written each."""
