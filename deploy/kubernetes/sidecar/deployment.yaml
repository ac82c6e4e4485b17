# A server beside each worker. It starts first and stops last (Kubernetes 1.29 or later).
apiVersion: apps/v1
kind: Deployment
metadata: { name: moeroute-worker }
spec:
  selector:
    matchLabels: { app: moeroute-worker }
  template:
    metadata:
      labels: { app: moeroute-worker }
    spec:
      initContainers:
        - name: moeroute
          image: moeroute
          restartPolicy: Always
          args:
            - serve
            - --listen=unix:/run/moeroute/sockets/server.sock
            - --metrics=0.0.0.0:9464
            - --health=0.0.0.0:9465
            - --log_format=json
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe: { grpc: { port: 9465 }, periodSeconds: 1, failureThreshold: 60 }
          readinessProbe: { grpc: { port: 9465 }, periodSeconds: 5 }
          livenessProbe: { grpc: { port: 9465 }, periodSeconds: 10, failureThreshold: 6 }
          resources:
            limits: { cpu: "2", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: sockets, mountPath: /run/moeroute }
      containers:
        # Stands for your engine. If that runs as another user, add it to --allow_uids above.
        - name: worker
          image: moeroute
          args: [top, "--server=unix:/run/moeroute/sockets/server.sock", --interval=60]
          resources:
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: sockets, mountPath: /run/moeroute }
      volumes:
        - { name: sockets, emptyDir: { medium: Memory } }
