global:
  scrape_interval: 5s
scrape_configs:
  - job_name: tidehorn
    static_configs:
      - targets: ["triton:8002"]
