"""Waiting for a server that has just been started."""

import time
from urllib.request import urlopen


def wait_until_healthy(url, is_alive):
    while True:
        try:
            urlopen(f"{url}/health").close()
            return
        except OSError:
            assert is_alive()
            time.sleep(0.2)
