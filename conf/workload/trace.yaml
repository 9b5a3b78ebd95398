defaults: [_traffic, _self_]
path: ???
columns: {}               # for other logs: +workload.columns.prompt_tokens=NAME, and so on
where: {}                 # keeps the rows that have a value, or one of a list: +workload.where.model=NAME
encoding: null            # such as shift_jis; null detects UTF-8, UTF-16 or Windows-1252
time_unit: null           # s, ms, us or ns
latency_unit: null        # the same, of the latencies that `validate` and `calibrate` read
day_first: null           # for dates such as 01/02/2024
decimal: null             # point or comma
hash_block_tokens: null   # tokens that each of `hash_ids` stands for
output_tokens: null       # for rows that give none
start_s: 0.0              # a window, counted from the file's earliest request
end_s: null
speedup: 1.0
