"""From rates to a stream: the plan, the schedule, and the mixing itself.

A *rate* is a weight in some unit (examples, tokens or characters). A *share* is a rate divided
by the sum of its mixture's rates.
"""
