name: glaucofed-coordinator
services:
  server:
    extends: {file: common.yaml, service: server}
    command: [server, start, /coordinator]
    restart: unless-stopped
    ports: ["${PORT:-8443}:${PORT:-8443}"]
    volumes: ["coordinator:/coordinator", "runs:/runs"]
volumes:
  coordinator:
  runs:
