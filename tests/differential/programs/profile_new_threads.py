import threading
import time

import workload  # noqa: F401

names = set()
threading.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
thread = threading.Thread(target=time.sleep, args=[0.3])
thread.start()
thread.join()
print(sorted(names))
