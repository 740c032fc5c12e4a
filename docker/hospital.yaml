name: glaucofed-hospital
services:
  client:
    extends: {file: common.yaml, service: client}
    command: [client, start, /kit.toml, --data, /data, --state, /state]
    restart: unless-stopped
    environment: [HTTPS_PROXY]
    volumes:
      - type: bind
        source: ${KIT:?set KIT to the absolute path of the kit}
        target: /kit.toml
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${DATA:?set DATA to the absolute path of the photographs}
        target: /data
        read_only: true
        bind: {create_host_path: false}
      - state:/state
volumes:
  state:
