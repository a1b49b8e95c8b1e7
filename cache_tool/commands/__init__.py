"""One module for each command, with `run(flag values, setup)`."""
