"""calls.py MODE [wait]: spends its time and memory in known Python functions."""

import hashlib
import sys
import threading
import time


def spin(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for _ in range(20_000):
            pass


class Heavy:
    def outer(self) -> None:
        self.middle()

    def middle(self) -> None:
        def größer() -> None:
            spin(0.3)  # line of größer

        größer()


def light_outer() -> None:
    light_middle()


def light_middle() -> None:
    light_inner()


def light_inner() -> None:
    spin(0.2)


def slow_key(number: int) -> int:
    spin(0.1)
    return number


def sorts() -> None:
    sorted(range(5), key=slow_key)


def hashes_without_gil() -> None:
    hashlib.pbkdf2_hmac("sha256", b"word", b"salt", 3_000_000)


def spins_with_gil() -> None:
    spin(0.5)


def fills_buffer() -> bytes:
    return b"x" * (256 << 20)


def waits_for_go() -> None:
    print("ready 1", flush=True)
    sys.stdin.readline()


def main() -> None:
    if len(sys.argv) > 2:
        waits_for_go()
    if sys.argv[1] == "split":
        for _ in range(2):
            Heavy().outer()
            light_outer()
    elif sys.argv[1] == "callback":
        sorts()
    elif sys.argv[1] == "memory":
        fills_buffer()
    elif sys.argv[1] == "threads":
        threads = [threading.Thread(target=work) for work in (hashes_without_gil, spins_with_gil)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


main()
