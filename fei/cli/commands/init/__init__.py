"""`fei init`."""
