"""What `fei train`, `fei eval` and `fei report` say about a model on labelled data."""
