# Replicas for inline RPCs across nodes. The secret moeroute-tls has tls.crt, tls.key and ca.crt.
apiVersion: apps/v1
kind: Deployment
metadata: { name: moeroute }
spec:
  replicas: 3
  minReadySeconds: 35 # So that every client has found a new replica before the next one stops.
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: moeroute }
  template:
    metadata:
      labels: { app: moeroute }
    spec:
      containers:
        - name: moeroute
          image: moeroute
          args:
            - serve
            - --listen=0.0.0.0:50051
            - --tls_certificate=/tls/tls.crt
            - --tls_key=/tls/tls.key
            - --tls_ca=/tls/ca.crt
            - --metrics=0.0.0.0:9464
            - --health=0.0.0.0:9465
            - --log_format=json
            - --max_connection_age=30s
          # It serves on until the Services no longer name it.
          lifecycle:
            preStop: { exec: { command: [sleep, "5"] } }
          ports:
            - { name: metrics, containerPort: 9464 }
            - { name: grpc, containerPort: 50051 }
          startupProbe: { grpc: { port: 9465 }, periodSeconds: 1, failureThreshold: 60 }
          readinessProbe: { grpc: { port: 9465 }, periodSeconds: 5 }
          livenessProbe: { grpc: { port: 9465 }, periodSeconds: 10, failureThreshold: 6 }
          resources:
            limits: { cpu: "4", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - { name: tls, secret: { secretName: moeroute-tls } }
