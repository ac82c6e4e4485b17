apiVersion: v1
kind: Service
metadata: { name: moeroute }
spec:
  selector: { app: moeroute }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
---
# The Service above balances connections, and a gRPC client keeps one. This name gives each replica's
# address, so that a client of dns:///moeroute-replicas:50051 spreads its calls.
apiVersion: v1
kind: Service
metadata: { name: moeroute-replicas }
spec:
  clusterIP: None
  selector: { app: moeroute }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: moeroute }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: moeroute }
