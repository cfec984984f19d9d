"""The state of a results directory: its records, its files and the corrections that users have made."""
