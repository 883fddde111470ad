from gpumem_exporter.analysis.growth.outlook import Holders, Limit, Observation

MIB = 2**20


def test_a_leak_that_starts_again_in_the_same_cgroup_always_has_a_time_left():
    holders, left = Holders(), []
    for minute in range(470):
        run, age = divmod(minute, 235)
        held, seen = (2000 + 126 * age) * MIB, Observation(60 * minute)
        seen.add(("host", run), held, (Limit("cgroup", 32768 * MIB - held, is_ram=True),))
        outlook = holders.observe(seen)["host", run]
        if run and outlook.finding.trend == "growing":
            left.append(outlook.seconds_left)
    assert len(left) > 150
    assert None not in left
