"""One reader for every trace. Start at `reader`.

files      opens a file and finds its rows, with `text`, `delimited` and `objects` for each kind
formats    says which column holds what, with `paths` for nested keys and parallel arrays,
           `nested` for objects that hold several requests, and `benchmarks` for load generators
filters    leaves out the rows that `workload.where` does not ask for
jobs       makes a job of each row, with `cells`, `times` and `latencies` for the values
turns      joins the rows of a session
selection  picks the rows of one run that the settings ask for, with `remarks` for what a log adds
reader     deals a file's rows to its runs
"""
