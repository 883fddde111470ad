import cProfile
import time

import workload  # noqa: F401

with cProfile.Profile() as profile:
    time.sleep(0.6)
print(sorted(getattr(entry.code, "co_name", entry.code) for entry in profile.getstats()))
