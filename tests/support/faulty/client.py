"""Stands in for `python ARGUMENTS`, by having `server.py` run them.

python client.py SOCKET_NAME ARGUMENTS
"""

import socket
import sys

with socket.socket(socket.AF_UNIX) as server:
    server.connect("\0" + sys.argv[1])
    server.sendall("\0".join(sys.argv[2:]).encode())
    server.shutdown(socket.SHUT_WR)
    sys.exit(server.recv(1)[0])
