"""What the three programs share: every record, exported name, cause and setting."""
