"""The classes that the package exports."""
