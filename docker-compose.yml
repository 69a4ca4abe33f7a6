# PostgreSQL, two replicas and a balancer, on http://127.0.0.1:8000.
# Set POSTGRES_PASSWORD before the first start, since the volume keeps it, and the keys before you
# publish it any further. Both can go in a file `.env`.
name: normserve

x-replica: &replica
  build: .
  command: ["serve", "--drain-seconds", "3", "--shutdown-seconds", "20"]
  environment:
    NORMSERVE_STORE: postgresql://normserve@postgres:5432/normserve
    PGPASSWORD: ${POSTGRES_PASSWORD:-normserve}
    NORMSERVE_READ_KEYS: ${NORMSERVE_READ_KEYS:-}
    NORMSERVE_WRITE_KEYS: ${NORMSERVE_WRITE_KEYS:-}
    NORMSERVE_PRELOAD: ${NORMSERVE_PRELOAD:-}
    # A container must listen on all of its addresses. Keys still count once they are set.
    NORMSERVE_ALLOW_UNAUTHENTICATED: "true"
    NORMSERVE_ALLOWED_HOSTS: balancer,replica-1,replica-2
  depends_on:
    postgres:
      condition: service_healthy
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  restart: unless-stopped

services:
  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: normserve
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-normserve}
      POSTGRES_DB: normserve
    volumes:
      - store:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets the database up listens only on a socket file.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "normserve"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  replica-1: *replica
  replica-2: *replica

  balancer:
    image: haproxy:2.6-alpine
    command: ["haproxy", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on:
      replica-1:
        condition: service_healthy
      replica-2:
        condition: service_healthy
    read_only: true
    restart: unless-stopped

volumes:
  store:
