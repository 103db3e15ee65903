# Written by `squall compose`. Each `up` trains once, ends by itself, and leaves a new folder in ./runs.

x-node: &node
  image: "squall:checkout-${EXPERIMENT:-light}"
  pull_policy: never
  user: "${SQUALL_USER:-1000:1000}"
  working_dir: /squall/inputs
  init: true
  read_only: true
  tmpfs: ["/tmp"]
  cap_drop: ["ALL"]
  security_opt: ["no-new-privileges:true"]
  networks: ["squall"]
  stop_grace_period: 20s
  healthcheck:
    test: ["CMD-SHELL", "find /tmp/heartbeat -newermt '-20 seconds' | grep -q ."]
    interval: 10s
  depends_on:
    setup:
      condition: service_completed_successfully

services:
  # Runs first and exits. It makes the run folder and the certificates, and is root only to hand them over.
  setup:
    image: "squall:checkout-${EXPERIMENT:-light}"
    build:
      context: .
      args:
        BASE: "${SQUALL_BASE:-python:3.12-slim}"
        TORCH_BASE: "${SQUALL_TORCH_BASE:-python:3.12-slim}"
        EXPERIMENT: "${EXPERIMENT:-}"
    user: "0:0"
    read_only: true
    tmpfs: ["/tmp"]
    cap_drop: ["ALL"]
    cap_add: ["CHOWN", "DAC_OVERRIDE", "FOWNER"]
    network_mode: none
    command: ["compose-setup", "--user", "${SQUALL_USER:-1000:1000}", "--", "${EXPERIMENT:-microgrid}"]
    volumes:
      - ".:/squall/project:ro"
      - "./runs:/squall/runs"
      - "inputs:/squall/inputs"
      - "monitor-certs:/squall/certs/monitor"
      - "world-certs:/squall/certs/world"
      - "proxy-certs:/squall/certs/proxy"
      - "agent-0-certs:/squall/certs/agent-0"
      - "agent-1-certs:/squall/certs/agent-1"
      - "agent-2-certs:/squall/certs/agent-2"
      - "agent-3-certs:/squall/certs/agent-3"
      - "agent-4-certs:/squall/certs/agent-4"
      - "agent-5-certs:/squall/certs/agent-5"
      - "server-certs:/squall/certs/server"

  monitor:
    <<: *node
    command: ["monitor", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--listen", "0.0.0.0:7400", "--resume", "--original", "/squall/inputs/original.yaml", "--heartbeat", "/tmp/heartbeat", "--optional-node", "--out=/squall/inputs/run"]
    volumes: ["inputs:/squall/inputs:ro", "monitor-certs:/squall/certs/monitor:ro", "./runs:/squall/inputs/runs"]

  world:
    <<: *node
    command: ["world", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--listen", "0.0.0.0:7400", "--peer=monitor=monitor:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "world-certs:/squall/certs/world:ro"]

  proxy:
    <<: *node
    command: ["proxy", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--listen", "0.0.0.0:7400", "--peer=monitor=monitor:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "proxy-certs:/squall/certs/proxy:ro"]

  agent-0:
    <<: *node
    command: ["agent", "--id", "0", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=world=world:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "agent-0-certs:/squall/certs/agent-0:ro"]

  agent-1:
    <<: *node
    command: ["agent", "--id", "1", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=world=world:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "agent-1-certs:/squall/certs/agent-1:ro"]

  agent-2:
    <<: *node
    command: ["agent", "--id", "2", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=world=world:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "agent-2-certs:/squall/certs/agent-2:ro"]

  agent-3:
    <<: *node
    command: ["agent", "--id", "3", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=world=world:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "agent-3-certs:/squall/certs/agent-3:ro"]

  agent-4:
    <<: *node
    command: ["agent", "--id", "4", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=world=world:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "agent-4-certs:/squall/certs/agent-4:ro"]

  agent-5:
    <<: *node
    command: ["agent", "--id", "5", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=world=world:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "agent-5-certs:/squall/certs/agent-5:ro"]

  server:
    <<: *node
    command: ["server", "/squall/inputs/experiment.yaml", "--certs", "/squall/certs", "--peer=monitor=monitor:7400", "--peer=proxy=proxy:7400", "--heartbeat", "/tmp/heartbeat", "--optional-node"]
    volumes: ["inputs:/squall/inputs:ro", "server-certs:/squall/certs/server:ro"]

  # `docker compose --profile live up` also serves the live page, until the run has ended.
  live:
    <<: *node
    profiles: ["live"]
    command: ["watch", "/squall/inputs/run", "--port=7480", "--in-container"]
    healthcheck: {disable: true}
    networks: ["live"]
    ports: ["127.0.0.1:${SQUALL_LIVE_PORT:-7480}:7480"]
    volumes: ["inputs:/squall/inputs:ro", "./runs:/squall/inputs/runs:ro"]

networks:
  squall:
    internal: true
  # An internal network cannot publish a port.
  live:

volumes:
  inputs:
  monitor-certs:
  world-certs:
  proxy-certs:
  agent-0-certs:
  agent-1-certs:
  agent-2-certs:
  agent-3-certs:
  agent-4-certs:
  agent-5-certs:
  server-certs:
