"""Pure logic: the step model, the ledger, culprits, cache misses, and the words for them."""
