# Airflow and the warehouse on PostgreSQL. See docs/deployment.md.
#   include/compose/make-env.sh; put gpubench.yaml in ./config; docker compose up --detach --wait
name: gpubench

x-shared-settings: &shared-settings
  GPUBENCH_HOME: /var/lib/gpubench
  GPUBENCH_CONFIG: /etc/gpubench/gpubench.yaml
  GPUBENCH_WAREHOUSE: postgresql://gpubench:${WAREHOUSE_PASSWORD:?run include/compose/make-env.sh}@postgres:5432/gpubench
  AIRFLOW_HOME: /var/lib/gpubench/airflow
  AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run include/compose/make-env.sh}
  AIRFLOW__CORE__DAGS_FOLDER: /opt/gpubench/dags
  AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT: "240"
  AIRFLOW__CORE__LOAD_EXAMPLES: "False"
  AIRFLOW__EDGE__API_URL: http://api-server:8080/edge_worker/v1/rpcapi
  AIRFLOW__EDGE__HEARTBEAT_INTERVAL: "10"
  AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT: "60"  # the usual 5 s is too short on a busy machine

# `z` lets containers read it under SELinux. Compose drops that label from a mount with `create_host_path: false`.
x-config: &config ./config:/etc/gpubench:ro,z

x-service: &service
  restart: unless-stopped
  logging:
    driver: local  # it rotates
  env_file:
    - {path: ./routes.env, required: false}  # the variables that alert routes name

x-server: &server
  <<: *service
  build: {context: ., target: server}
  init: true
  environment: &server-settings
    <<: *shared-settings
    AIRFLOW__API__BASE_URL: ${GPUBENCH_URL:-http://localhost:${GPUBENCH_PORT:-8080}}
    AIRFLOW__API__HOST: 0.0.0.0  # of the container; `ports` says who can reach it
    AIRFLOW__API__PORT: "8080"
    AIRFLOW__API__SECRET_KEY: ${API_SECRET_KEY:?run include/compose/make-env.sh}
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "False"
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor,airflow.providers.edge3.executors.EdgeExecutor
    AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run include/compose/make-env.sh}
    AIRFLOW__CORE__PARALLELISM: ${GPUBENCH_PARALLELISM:-12}
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /var/lib/gpubench/passwords.json
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
    # Parsing takes CPU from the benchmarks, and only the config can change the DAGs.
    AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT: "300"
    AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL: "300"
    AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES: "1"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow:${POSTGRES_PASSWORD:?run include/compose/make-env.sh}@postgres:5432/airflow
    AIRFLOW__EDGE__API_ENABLED: "True"
  volumes:
    - *config
    - server:/var/lib/gpubench
  depends_on:
    init: {condition: service_completed_successfully}

# Airflow's checks start Python, so they are rare: this machine may be measuring.
x-seldom: &seldom {interval: 5m, timeout: 2m, retries: 3, start_period: 5m, start_interval: 10s}

x-worker: &worker
  <<: *service
  # In /dev/shm, no pid file outlives a killed worker.
  command: [airflow, edge, worker, --queues, "${GPUBENCH_QUEUE:-gpu}", --edge-hostname, "${GPUBENCH_QUEUE:-gpu}", --pid, /dev/shm/edge-worker.pid]
  pid: host  # the driver reports memory by the host's process ids
  # Host process ids need this under SELinux, and it spares the host's models and locks a new label.
  security_opt: [label=disable]
  stop_grace_period: 1m
  environment: *shared-settings
  volumes:
    - *config
    - worker:/var/lib/gpubench
    - {type: bind, source: "${GPUBENCH_MODELS:-./models}", target: /models, read_only: true, bind: {create_host_path: false}}
    # Shared with `gpubench run` on the host, so that the two take turns.
    - {type: bind, source: /tmp/gpubench-locks, target: /tmp/gpubench-locks, bind: {create_host_path: false}}
  depends_on:
    api-server: {condition: service_healthy}
  healthcheck:
    <<: *seldom
    test: [CMD, sh, -c, 'kill -0 "$$(cat /dev/shm/edge-worker.pid)"']

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    logging:
      driver: local
    shm_size: 256m
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run include/compose/make-env.sh}
      WAREHOUSE_PASSWORD: ${WAREHOUSE_PASSWORD:?run include/compose/make-env.sh}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./include/compose/warehouse.sql:/docker-entrypoint-initdb.d/warehouse.sql:ro,z
    ports:
      - ${GPUBENCH_BIND:-127.0.0.1}:${GPUBENCH_POSTGRES_PORT:-5432}:5432
    healthcheck:
      # Over TCP: the first start's temporary server answers on the socket too soon.
      test: [CMD, pg_isready, --host, postgres, --port, "5432", --username, airflow]
      interval: 10s
      start_period: 1m

  init:
    <<: *server
    restart: "no"
    environment:
      <<: *server-settings
      ADMIN_PASSWORD: ${ADMIN_PASSWORD:?run include/compose/make-env.sh}
    # `gpubench alerts` checks the config, and creates or upgrades the warehouse.
    command:
      - sh
      - -ec
      - |
        gpubench alerts
        airflow db migrate
        umask 077
        python -c 'import json, os; print(json.dumps({"admin": os.environ["ADMIN_PASSWORD"]}))' \
          > "$$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *server
    command: [airflow, api-server]
    ports:
      - ${GPUBENCH_BIND:-127.0.0.1}:${GPUBENCH_PORT:-8080}:8080
    healthcheck:
      # The API that tasks report to. It sets itself up on its first request, which should not be a task's.
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://api-server:8080/execution/health"]
      interval: 30s
      start_period: 5m
      start_interval: 2s

  scheduler:
    <<: *server
    command: [airflow, scheduler, --skip-serve-logs]
    depends_on:
      api-server: {condition: service_healthy}  # a task that is due at once needs it
    healthcheck:
      <<: *seldom
      test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]

  dag-processor:
    <<: *server
    command: [airflow, dag-processor]
    healthcheck:
      <<: *seldom
      test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]

  worker-nvidia:
    <<: *worker
    profiles: [nvidia]
    build:
      context: .
      target: worker
      args:
        BASE: ${NVIDIA_IMAGE:-nvidia/cuda:13.0.1-devel-ubuntu24.04}
        EXTRAS: airflow,parquet,postgres,torch
    environment:
      <<: *shared-settings
      NVIDIA_DRIVER_CAPABILITIES: compute,utility,graphics  # graphics brings the Vulkan driver
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility, graphics]}

  worker-amd:
    <<: *worker
    profiles: [amd]
    build:
      context: .
      target: worker
      args:
        BASE: ${ROCM_IMAGE:-rocm/dev-ubuntu-24.04:7.2.4-complete}
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${VIDEO_GID:-44}", "${RENDER_GID:-992}"]

volumes:
  postgres:
  server:
  worker:
