"""The kinds of model file. `table` recognises them, and names the functions that open and describe each."""
