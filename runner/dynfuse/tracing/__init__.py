"""What a front end needs to write a spec whose sizes may be symbolic. None of it knows of any one format.

A `Trace` records calls of operators, takes their shapes from the operators' own rules, and folds shape
arithmetic as it grows. `formulas` then writes what is left.
"""
