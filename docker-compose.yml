# Builds what model_repository/models.toml lists inside the serving image, so the plans match its TensorRT.
x-server: &server
  init: true
  restart: unless-stopped
  shm_size: 8gb
  stop_grace_period: 20s
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  networks:
    default:
      aliases: [triton]
  environment:
    - HF_TOKEN
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/v2/health/ready"]
    start_period: 30m

x-cpu-image: &cpu-image
  context: .
  args:
    BASE: python:3.12-bookworm
    EXTRAS: gateway,triton

services:
  tidehorn:
    <<: *server
    build: .
    volumes:
      - models:/models
      - ./model_repository/models.toml:/models/models.toml:ro
      - cache:/home/tidehorn/.cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    build: *cpu-image
    volumes:
      - cpu-models:/models
      - ./model_repository/models.toml:/models/models.toml:ro
      - cache:/home/tidehorn/.cache

  gateway:
    profiles: [gateway]
    build: *cpu-image
    command: [tidehorn, gateway, --url, "triton:8001", --host, 0.0.0.0]
    init: true
    restart: unless-stopped
    environment:
      - TIDEHORN_API_KEY
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboard.json:ro

volumes:
  models:
  cpu-models:
  cache:
  prometheus:
