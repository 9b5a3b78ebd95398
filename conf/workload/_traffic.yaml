requests: null            # how many; of a trace, the first so many
rate: null                # open loop, in requests/s; a trace is stretched to it
concurrency: null         # closed loop: this many clients, in place of any rate
arrivals: null            # poisson (the default), gamma, uniform or all_at_once; replaces a trace's own times
burstiness: 2.0           # of gamma: the gaps' standard deviation over their mean
end_rate: null            # ramp from `rate` to this
length_scale: 1.0
clip: false               # shorten what exceeds the model's context, instead of rejecting it
tenants: {}               # name: share of the traffic
cancel_after_s: null      # clients give up after this long
think_s: 0.0              # between the turns of a conversation
