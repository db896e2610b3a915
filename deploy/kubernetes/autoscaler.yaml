apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tidehorn
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tidehorn}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: tidehorn_queue_depth}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleDown:  # a new pod takes minutes to build
      stabilizationWindowSeconds: 900
