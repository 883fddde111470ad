import gc
import sqlite3

import workload

database = sqlite3.connect(":memory:")  # usable on this thread only
database.execute("create table log(x)")


class Entry:
    def __init__(self):
        self.me = self

    def __del__(self):
        database.execute("insert into log values(1)")


for _ in range(40):
    Entry()
    workload.step()
gc.collect()
print(database.execute("select count(*) from log").fetchone())
database.close()
