"""A script that all-gathers its standard input through Open MPI, and prints the list as JSON.

In a process of its own, MPI's start can be given up on, and its threads, signal handlers and
memory hooks stay out of the training. It imports nothing of tfmulti.
"""

import ctypes
import json
import sys


def all_gather(library: str, ranks: int, text: str) -> list[str]:
    mpi = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # its plug-ins need its symbols
    world, byte = (
        ctypes.byref(ctypes.c_char.in_dll(mpi, name))
        for name in ("ompi_mpi_comm_world", "ompi_mpi_byte")
    )

    def gather(data: bytes, size: int) -> list[bytes]:
        received = ctypes.create_string_buffer(size * ranks)
        mpi.MPI_Allgather(data.ljust(size), size, byte, received, size, byte, world)
        table = received.raw
        return [table[rank * size : (rank + 1) * size] for rank in range(ranks)]

    mpi.MPI_Init(None, None)  # an error in any of these calls ends the process
    data = text.encode()
    everyone = gather(data, max(map(int, gather(b"%d" % len(data), 16))))
    mpi.MPI_Finalize()
    return [theirs.decode().rstrip() for theirs in everyone]


if __name__ == "__main__":
    try:
        print("\n" + json.dumps(all_gather(sys.argv[1], int(sys.argv[2]), sys.stdin.read())))
    except OSError as error:
        sys.exit(str(error))
