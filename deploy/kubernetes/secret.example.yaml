# Fill in a copy, outside version control. While the keys are empty, the service refuses to start.
apiVersion: v1
kind: Secret
metadata:
  name: normserve
stringData:
  store: postgresql://normserve:PASSWORD@postgres:5432/normserve
  # With commas between several. `openssl rand -hex 24` makes one.
  read-keys: ""
  write-keys: ""
