# Every node needs TRUSTLORA_ADMIN_KEY and TRUSTLORA_DATABASE_URL in its environment.
http_options:
  host: 127.0.0.1 # 0.0.0.0 to serve the network.
  port: 8000

applications:
  - name: trustlora
    route_prefix: /
    import_path: trustlora.ray_serve:app
    args: {} # Settings, such as {model: /models/parts, rate_limit: 100}.
    deployments:
      - name: trustlora
        num_replicas: 2
        # Keep it above queue_size, so that the service refuses a flood before Ray queues it.
        max_ongoing_requests: 1024
        graceful_shutdown_timeout_s: 320
        ray_actor_options:
          num_cpus: 1 # Also its number of threads.
          num_gpus: 0
        logging_config:
          encoding: JSON
          enable_access_log: false
