# Headless, since a gRPC client keeps one connection: a balancer has to see each pod to spread its calls.
apiVersion: v1
kind: Service
metadata:
  name: tidehorn
spec:
  clusterIP: None
  selector: {app: tidehorn}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001, appProtocol: grpc}
    - {name: metrics, port: 8002}
