"""Find the personal values of records, and attack them."""
