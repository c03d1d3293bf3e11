# Everything on one machine. Ports are published on loopback only. See docs/deploy.md.
name: fabricscope

x-fabricscope: &fabricscope
  image: fabricscope:0.1.0
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]

  fabricscope:
    <<: *fabricscope
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: run --kafka kafka:19092 --store /data/store --config /etc/fabricscope/config.yaml --metrics 0.0.0.0:9464
    depends_on: [kafka]
    volumes: ["store:/data", "./config.yaml:/etc/fabricscope/config.yaml:ro"]
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s
      start_period: 2m

  dashboard:
    <<: *fabricscope
    command: dashboard --store /data/store --host 0.0.0.0 --port 8501 --password-file /run/secrets/dashboard-password
    depends_on:
      fabricscope: {condition: service_healthy}
    ports: ["127.0.0.1:8501:8501"]
    volumes: ["store:/data"]  # written to by the silence button
    secrets: [dashboard-password]

  simulator:
    <<: *fabricscope
    profiles: [demo]
    command: simulate demo --kafka kafka:19092 --realtime --duration forever
    depends_on:
      fabricscope: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command: [--config.file=/etc/alertmanager/alertmanager.yml, --storage.path=/alertmanager, --cluster.listen-address=]
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro", "alertmanager:/alertmanager"]

secrets:
  dashboard-password: {file: ./dashboard-password}

volumes:
  alertmanager:
  kafka:
  prometheus:
  store:
