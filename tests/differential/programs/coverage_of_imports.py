import os

import coverage
import workload

measured = coverage.Coverage(data_file=None, omit=["*/workload.py", "*/counted_pool.py"])
measured.set_option("run:disable_warnings", ["no-ctracer"])
measured.start()
(lambda: __import__("colorsys"))()
workload.step(0.3)
measured.stop()
print(sorted(map(os.path.basename, measured.get_data().measured_files())))
