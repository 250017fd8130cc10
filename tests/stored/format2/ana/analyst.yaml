format: 1
name: ana
server: 127.0.0.1:1
