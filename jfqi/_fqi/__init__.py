"""The FQI loop and what plugs into it."""
