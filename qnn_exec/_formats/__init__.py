"""The kinds of model file. `table` recognises them, and each has a module that describes and opens it."""
