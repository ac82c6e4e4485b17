# One server a node. Workers mount the node's /run/moeroute, and run as root or a uid allowed here.
# It claims no GPU; docs/operation.md says how to give it them.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: moeroute-node }
spec:
  selector:
    matchLabels: { app: moeroute-node }
  template:
    metadata:
      labels: { app: moeroute-node }
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists }
      initContainers:
        # The node makes the folder as root.
        - name: own-the-folder
          image: moeroute
          command: [chown, "$(OWNER)", /run/moeroute]
          env:
            - { name: OWNER, value: "" } # The pod's runAsUser, by kustomization.yaml.
          resources:
            limits: { cpu: "1", memory: 64Mi }
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: sockets, mountPath: /run/moeroute }
      containers:
        - name: moeroute
          image: moeroute
          args:
            - serve
            - --devices=cpu:0,cpu:1
            - --allow_uids=1000
            - --metrics=0.0.0.0:9464
            - --health=0.0.0.0:9465
            - --log_format=json
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe: { grpc: { port: 9465 }, periodSeconds: 1, failureThreshold: 60 }
          readinessProbe: { grpc: { port: 9465 }, periodSeconds: 5 }
          livenessProbe: { grpc: { port: 9465 }, periodSeconds: 10, failureThreshold: 6 }
          resources:
            limits: { cpu: "3", memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: sockets, mountPath: /run/moeroute }
      volumes:
        - name: sockets
          hostPath: { path: /run/moeroute, type: DirectoryOrCreate }
