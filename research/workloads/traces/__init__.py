"""One reader for every trace. Start at `reader`.

files      opens a file and finds its rows, with `text`, `delimited` and `objects` for each kind
formats    says which column holds what, with `nested` for objects that hold several requests
jobs       makes a job of each row, with `cells` and `times` for the values
latencies  reads and checks what a log measured
turns      joins the rows of a session
reader     picks the rows that the settings ask for
"""
