"""The paths and schemas of the files that the stages exchange."""
