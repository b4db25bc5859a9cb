"""Holds each size (in MiB) on the first CUDA device for 5 ms. It calls the driver, so no pool keeps the memory."""

import argparse
import ctypes
import sys
import time

HOLD_S = 0.005
PERIOD_S = 0.2


def main(sizes_mib: list[int]) -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    device, context, pointer = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    start = time.perf_counter() + 0.4
    for number, size in enumerate(sizes_mib):
        time.sleep(max(0, start + number * PERIOD_S - time.perf_counter()))
        asked = time.perf_counter()
        call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size * 2**20))
        release_at = time.perf_counter() + HOLD_S
        while time.perf_counter() < release_at:  # sleep would overshoot
            pass
        call("cuMemFree_v2", pointer)
        print(f"{1000 * (time.perf_counter() - asked):.2f}")
    time.sleep(0.3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes_mib", type=int, nargs="+")
    main(parser.parse_args().sizes_mib)
