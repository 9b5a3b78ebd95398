"""What a run leaves: its record, the tables made from that, and their metrics."""
