import threading

import workload

threading.Thread(target=workload.step, args=[0.2]).start()
for thread in threading.enumerate()[1:]:
    thread.join()
print(threading.active_count())
