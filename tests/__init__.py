"""A regular package, so that no `tests` that a dependency installs can hide it."""
