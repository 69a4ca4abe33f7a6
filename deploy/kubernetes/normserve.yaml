# Two replicas on a PostgreSQL database of your own. No cluster has run this: see docs/operations.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: normserve
  labels: &labels
    app.kubernetes.io/name: normserve
spec:
  replicas: 2
  selector:
    matchLabels: *labels
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # A Service's variables would have the prefix of the settings.
      enableServiceLinks: false
      # The drain, then the requests in flight, and some time to store drift and export spans.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: normserve
          # Build the Dockerfile, and name your copy of the image here.
          image: normserve.invalid/normserve:replace-me
          # A stopping pod serves on until every node has taken it out of the Service.
          args: ["serve", "--drain-seconds", "10", "--shutdown-seconds", "20"]
          env:
            - name: NORMSERVE_STORE
              valueFrom:
                secretKeyRef: {name: normserve, key: store}
            - name: NORMSERVE_READ_KEYS
              valueFrom:
                secretKeyRef: {name: normserve, key: read-keys}
            - name: NORMSERVE_WRITE_KEYS
              valueFrom:
                secretKeyRef: {name: normserve, key: write-keys}
          ports:
            - name: http
              containerPort: 8000
          # Each new pod compiles its kernels before it listens.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The limit leaves room for one worker's default bounds on requests and caches.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: normserve
spec:
  selector:
    app.kubernetes.io/name: normserve
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: normserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: normserve
