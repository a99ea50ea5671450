"""SimpleTrace: trace generations to the corpus documents that they copy."""
