"""A tcpSocket or httpGet probe, as a program that exits 0 if it passes. So every probe is a command to a supervisor."""

import json
import socket
import sys


def main() -> None:
    probe = json.loads(sys.argv[1])
    if "path" not in probe:
        socket.create_connection((probe["host"], probe["port"])).close()
        return
    import http.client
    import ssl

    if probe.get("scheme") == "HTTPS":
        # A kubelet checks no certificate either: the question is whether the server answers.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        connection: http.client.HTTPConnection = http.client.HTTPSConnection(probe["host"], probe["port"], context=tls)
    else:
        connection = http.client.HTTPConnection(probe["host"], probe["port"])
    headers = {header["name"]: header["value"] for header in probe.get("httpHeaders") or ()}
    connection.request("GET", probe["path"], headers=headers)
    sys.exit(not 200 <= connection.getresponse().status < 400)
