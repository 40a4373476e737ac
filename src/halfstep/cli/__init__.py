"""The command line: parsing and printing. Heavy imports wait until a command runs."""
