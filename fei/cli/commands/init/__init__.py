"""`fei init`: the command, what it infers from the data and a pretrained model, and its config templates."""
