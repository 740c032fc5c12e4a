# A coordinator and three sites with synthetic images, on an internal network without external access.
name: glaucofed-demo

x-site: &site
  extends: {file: common.yaml, service: client}
  depends_on: {setup: {condition: service_completed_successfully}}

services:
  setup:
    extends: {file: common.yaml, service: server}
    entrypoint: [python, -m, glaucofed_simulations.demo_federation]
    command: [/coordinator, /exchange, server, "8443", /state/a, /state/b, /state/c]
    volumes: ["coordinator:/coordinator", "exchange:/exchange", "state-a:/state/a", "state-b:/state/b", "state-c:/state/c"]
  server:
    extends: {file: common.yaml, service: server}
    command: [server, start, /coordinator]
    depends_on: {setup: {condition: service_completed_successfully}}
    volumes: ["coordinator:/coordinator", "exchange:/exchange:ro", "runs:/runs"]
    healthcheck: {test: [CMD, glaucofed, server, status, /coordinator], interval: 10s, retries: 12}
  study:
    extends: {file: common.yaml, service: server}
    command: [server, run, /coordinator, --out, /runs/demo, --study, /exchange/study.toml]
    network_mode: service:server
    depends_on: {server: {condition: service_healthy}}
    volumes: ["coordinator:/coordinator", "exchange:/exchange:ro", "runs:/runs"]
  a:
    <<: *site
    command: [client, start, /exchange/synthetic-a.kit, --data, /exchange/synthetic-a, --state, /state]
    volumes: ["exchange:/exchange:ro", "state-a:/state"]
  b:
    <<: *site
    command: [client, start, /exchange/synthetic-b.kit, --data, /exchange/synthetic-b, --state, /state]
    volumes: ["exchange:/exchange:ro", "state-b:/state"]
  c:
    <<: *site
    command: [client, start, /exchange/synthetic-c.kit, --data, /exchange/synthetic-c, --state, /state]
    volumes: ["exchange:/exchange:ro", "state-c:/state"]

networks:
  default: {internal: true}
volumes: {coordinator: {}, exchange: {}, runs: {}, state-a: {}, state-b: {}, state-c: {}}
