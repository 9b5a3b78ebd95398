"""One reader for every trace. Start at `reader`.

files      opens a file and finds its rows, with `text`, `delimited` and `objects` for each kind
rows       holds them by column, and words the error of a cell
formats    says which column holds what, with `paths` for nested keys and parallel arrays,
           `nested` for objects that hold several requests, and `benchmarks` for load generators
filters    leaves out the rows that `workload.where` does not ask for
jobs       makes a job of each row, with `numbers` for its arrival and lengths, `fields` for the
           rest, and `cells`, `times` and `latencies` for single values
turns      joins the rows of a session
selection  picks the rows of one run that the settings ask for, with `remarks` for what a log adds
reader     deals a file's rows to its runs
"""
