class Meter:
    def __init__(self):
        self.history = []

    def update(self, scores):
        self.history.append(scores)  # FIX
