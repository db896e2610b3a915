apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidehorn
spec:
  selector:
    matchLabels: {app: tidehorn}
  template:
    metadata:
      labels: {app: tidehorn}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      terminationGracePeriodSeconds: 30
      initContainers:
        # On the pod's own GPU, so that the plans and the choice of executors suit it.
        - name: build
          image: tidehorn
          command: [tidehorn, build, --repository, /models]
          envFrom:
            - secretRef: {name: tidehorn, optional: true}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: listing, mountPath: /models/models.toml, subPath: models.toml}
      containers:
        - name: server
          image: tidehorn
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: 8, memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            failureThreshold: 1
          livenessProbe:  # patient enough for `tidehorn serve` to start Triton again itself
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            failureThreshold: 12
          lifecycle:
            preStop:  # until balancers have stopped sending
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - {name: listing, configMap: {name: tidehorn-models}}
