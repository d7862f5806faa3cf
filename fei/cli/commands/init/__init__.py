"""`fei init`: the command, its inference of table columns, and its config templates."""
