"""Pictures and reports of stored runs."""
