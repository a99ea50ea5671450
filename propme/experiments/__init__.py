"""The experiment runner's library: it turns a TOML file into a list of stage commands."""
