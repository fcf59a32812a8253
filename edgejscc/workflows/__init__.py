"""One function for each command, with no argument parsing or printing."""
