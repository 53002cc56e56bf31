from cupy._card import card


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__({2: "cudaErrorMemoryAllocation: out of memory", 100: "cudaErrorNoDevice"}[status])


def getDeviceCount():
    if not card.count:
        raise CUDARuntimeError(100)
    return card.count


def getDeviceProperties(device):
    return {"name": b"CuPy stand-in (not a GPU)"}


def runtimeGetVersion():
    return 0
