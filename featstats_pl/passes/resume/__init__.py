"""What an interrupted pass leaves for the next one."""
