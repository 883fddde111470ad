import multiprocessing

import workload

with multiprocessing.get_context("fork").Pool(2) as pool:
    workload.step(0.1)
    print(pool.map(abs, range(-3, 3)))
