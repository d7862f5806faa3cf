"""What the other operators are built on: elementwise base classes, sizes, reshaping and variables."""
