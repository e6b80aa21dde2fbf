"""Ray, the ledger, storage and progress."""
