"""Where requests come from: synthetic generators and trace files."""
