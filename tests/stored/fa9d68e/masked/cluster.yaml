format: 1
address: 127.0.0.1:8443
link_port: 9091
