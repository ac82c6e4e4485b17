"""The files that the commands and the plugins read and write."""
