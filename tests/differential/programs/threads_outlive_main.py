import threading

import workload

threading.Thread(target=workload.step, args=[60], daemon=True).start()
threading.Timer(0.2, print, ["late"]).start()
