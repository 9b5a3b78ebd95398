# Every step takes exactly this long, and nothing else costs time.
name: constant
step_s: 0.01
