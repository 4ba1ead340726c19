"""From files to records, splits and tokens."""
