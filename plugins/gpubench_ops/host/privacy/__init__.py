"""What may be stored of a user's variables, options and commands. All that is not listed here stays out."""
