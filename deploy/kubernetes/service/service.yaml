apiVersion: v1
kind: Service
metadata: { name: moeroute }
spec:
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
