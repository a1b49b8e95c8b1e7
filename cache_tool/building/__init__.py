"""A build, as stages of jobs that an engine only has to schedule.

Pass one preprocesses each *unit* of a split into *runs*: files of records sorted by a key. Pass
two merges each range of keys into a shard. Units are cut by the data alone, so the bytes written
depend on neither the number of workers nor the engine.
"""
