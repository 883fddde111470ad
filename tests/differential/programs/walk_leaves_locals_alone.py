import workload


def function(argument):
    def inner():
        return argument

    snapshot = locals()
    later = [bytearray(2**20)]
    for _ in workload.walks(3):
        pass
    print(sorted(snapshot), len(later), inner())


function(1)
