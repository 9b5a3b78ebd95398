"""One reader for every trace. Start at `reader`.

files      opens a file and finds its rows, with `text`, `delimited` and `objects` for each kind
formats    says which column holds what
jobs       makes a job of each row, with `cells` and `times` for the values
reader     picks the rows that the settings ask for
"""
