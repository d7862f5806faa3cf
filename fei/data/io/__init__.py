"""Low-level decoding of text, images and IDX files, and downloads. CSV is parsed in `tables/csv_parser.py`."""
